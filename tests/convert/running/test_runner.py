import pytest
import torch

from gguf_tools.container.values import natural
from hf2gguf import Error
from hf2gguf.measuring.hessians import SquaredInputs
from hf2gguf.opening.mapped import open_model
from hf2gguf.running.devices import open_device
from hf2gguf.running.runner import LayerRunner
from hf2gguf.text.chunks import read_chunks
from tests.support import families, metrics, packers, tiny

BATCHES = [torch.tensor([tiny.TOKENS]), torch.tensor([tiny.TOKENS[::-1][:20]])]


def runner_of(folder):
    return LayerRunner(open_model(folder).source, open_device("auto"))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", families.sample())
def test_it_gives_what_the_whole_model_gives(name, packed, tmp_path):
    folder = twin = families.build(name, tmp_path)
    if packed:
        twin = packers.quantize(folder, packers.PACKERS["nvfp4"], packers.is_linear_or_fused)
    first, second = runner_of(folder).outputs(BATCHES)
    assert metrics.distance(first[0].cpu().numpy(), families.expected(name, twin)) < 2e-5
    assert second.shape[1] == 20


@pytest.mark.parametrize("packer", packers.PACKERS)
def test_every_format(packer, tmp_path):
    folder = families.build("mixtral", tmp_path)
    twin = packers.quantize(folder, packers.PACKERS[packer])
    assert metrics.distance(next(runner_of(folder).outputs(BATCHES))[0].cpu().numpy(), tiny.logits(twin)) < 2e-5


@pytest.mark.parametrize("name", families.sample("llama", "gemma2", "gpt_oss", "deepseek_v3", "gpt2", "bert"))
def test_calibration_sees_in_a_batch_what_the_exact_model_sees_in_each_chunk(name, tmp_path, monkeypatch):
    source, found = open_model(families.build(name, tmp_path)).source, []
    for is_exact in False, True:
        runner = LayerRunner(source, open_device("cpu"), is_exact=is_exact)
        found.append(hook := SquaredInputs(torch.float64))
        runner.run_with_hook([BATCHES[0], BATCHES[0].flip(1), BATCHES[1]], hook, after_layer=lambda _: None)
        monkeypatch.setattr("hf2gguf.running.batching._MOST_TOKENS", 1)
    fast, exact = found
    assert fast.counts == exact.counts
    assert max((fast.sums[key] - sums).norm() / (sums.norm() + 1e-20) for key, sums in exact.sums.items()) < 1e-3


def test_one_layer_is_loaded_at_a_time_and_read_once(tmp_path):
    runner, loaded = runner_of(families.build("smollm3", tmp_path)), []
    for layer in runner.model.layers:
        layer.mlp.register_forward_pre_hook(
            lambda *_: loaded.append([not it.mlp.up_proj.weight.is_meta for it in runner.model.layers])
        )
    list(runner.outputs(BATCHES))
    assert loaded == [[index == now for index in range(4)] for now in range(4) for _ in BATCHES]


@pytest.mark.parametrize("name", ["cuda:99", "xpu:99", "mps:99", "tpu"])
def test_an_unavailable_device(name):
    with pytest.raises(Error, match="cpu"):
        open_device(name)


@pytest.mark.parametrize(
    ("context", "max_chunks", "keys", "expected"),
    [
        (4, None, {}, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (4, 1, {}, [[0, 1, 2, 3]]),
        (4, None, {"tokenizer.ggml.add_bos_token": True}, [[0, 1, 2, 3], [0, 5, 6, 7]]),
        (8, None, {"llama.context_length": 5}, [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]),
        (None, None, {}, [list(range(10))]),
    ],
)
def test_text_is_cut_into_chunks(context, max_chunks, keys, expected):
    metadata = {key: natural(value) for key, value in ({"general.architecture": "llama"} | keys).items()}
    assert read_chunks(None, lambda _text: list(range(10)), metadata, context, max_chunks) == expected
