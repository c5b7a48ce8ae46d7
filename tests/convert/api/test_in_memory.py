"""`convert` and `convert_adapter` on the models that trainers hold."""

import copy
import gc
import shutil
import subprocess
import sys
import tempfile
import weakref
from functools import partial
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from hf2gguf import Error, convert, convert_adapter
from hf2gguf.opening.in_memory.modules import HeldModel
from hf2gguf.opening.in_memory.stored_form import stored_form
from tests.support import families, ggufs, libllama, metrics, projectors, tiny
from tests.support.adapters import adapted
from tests.support.commands import ROOT
from tests.support.in_memory import contents

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

TRAINED = tiny.TOKENS[2:5]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("held") / "acme", tie_word_embeddings=True, attention_bias=True)


@pytest.fixture
def model(base):
    return tiny.load(base)


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("fake", store=torch.distributed.HashStore(), rank=0, world_size=2)
    yield
    torch.distributed.destroy_process_group()


def converted(model, path, **options):
    convert(model, path, **{"tokenizer": tiny.tokenizer(), "outtype": "f32", "overwrite": True} | options)
    return path


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([tiny.TOKENS])).logits[0].float().numpy()


def error_of(model, path):
    return metrics.distance(libllama.logits(converted(model, path), tiny.TOKENS), logits_of(model))


def with_second(model, **settings):
    """Both adapters are then active."""
    model.add_adapter("second", peft.LoraConfig(**{"r": 3, "lora_alpha": 9, "init_lora_weights": False} | settings))
    model.base_model.set_adapter(["default", "second"])
    return model.eval()


@pytest.mark.parametrize(
    ("dtype", "outtype"), [(torch.bfloat16, "auto"), (torch.float16, "auto"), (torch.float32, "q4_k_m")]
)
def test_the_file_is_that_of_the_saved_model(model, tmp_path, out, dtype, outtype):
    model.to(dtype).resize_token_embeddings(400, mean_resizing=False)
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(["<new>"])
    model.generation_config.update(do_sample=True, temperature=0.5)
    report = convert(model, out, tokenizer=tokenizer, outtype=outtype)
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "acme")
    assert contents(out) == contents(convert(tmp_path / "acme", outtype=outtype).output)
    assert "<new>" in ggufs.keys(out)["tokenizer.ggml.tokens"] and "output.weight" not in ggufs.types(out)
    assert report.source == "LlamaForCausalLM in memory"


def test_an_adapter_gives_the_tensors_that_its_folder_does(model, tmp_path, out):
    model = adapted(model, use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"down_proj": 30})
    model.save_pretrained(tmp_path / "acme")
    for function, options in ((convert, {"tokenizer": tiny.tokenizer()}), (convert_adapter, {})):
        found = contents(function(model, out, **options).output)
        saved = contents(function(tmp_path / "acme", tmp_path / "saved.gguf").output)
        assert found == {key: value for key, value in saved.items() if key != "general.tags"}  # of PEFT's own card


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True, "target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"trainable_token_indices": TRAINED},
        {"trainable_token_indices": TRAINED, "target_modules": ["lm_head"]},
        {"trainable_token_indices": {"embed_tokens": TRAINED, "lm_head": [7]}},
        {"modules_to_save": ["embed_tokens", "norm"], "bias": "all"},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2], [1, 2]]},
    ],
    ids=" ".join,
)
def test_the_file_computes_what_the_adapted_model_does(model, out, settings):
    assert error_of(adapted(model, **settings), out) < 1e-4


def test_the_file_follows_the_state_of_the_adapters(model, out):
    model, seen = adapted(model, modules_to_save=["norm"]), set()

    def check():
        assert error_of(model, out) < 1e-4
        seen.add(logits_of(model)[-1, 0].round(3))

    with model.disable_adapter():
        check()
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        check()
    model.merge_adapter()
    check()
    with pytest.raises(Error, match="unmerge_adapter"), model.disable_adapter():
        converted(model, out)
    model.unmerge_adapter()
    model.add_adapter("other", peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    model.set_adapter("other")
    check()
    assert len(seen) == 4


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_several_active_adapters_add_up(tmp_path, out, family):
    folder = families.build(family, tmp_path)
    first, second = (EXPERTS, EXPERTS) if "moe" in family else ({}, {"target_modules": ["q_proj", "up_proj"]})
    model = with_second(adapted(tiny.load(folder), **first), **second)
    assert error_of(model, out) < 1e-4
    pair = convert(folder, outtype="f32").output, convert_adapter(model, tmp_path / "lora.gguf").output
    assert metrics.distance(libllama.logits(pair, tiny.TOKENS), logits_of(model)) < 1e-3


def test_transformers_own_adapters_and_trainable_tokens_alone(base, model, tmp_path, out):
    model.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), "own")
    assert error_of(model, out) < 1e-4 < metrics.distance(tiny.logits(base), logits_of(model))
    assert "blk.0.attn_v.weight.lora_a" in contents(convert_adapter(model, out).output)
    model = peft.get_peft_model(tiny.load(base), peft.TrainableTokensConfig(token_indices=TRAINED, init_weights=False))
    assert error_of(model, out) < 1e-4 and "output.weight" not in ggufs.types(out)
    model.save_pretrained(tmp_path / "tokens")
    convert(tmp_path / "tokens", out, outtype="f32")
    assert metrics.distance(libllama.logits(out, tiny.TOKENS), logits_of(model)) < 1e-4


@pytest.mark.usefixtures("process_group")
def test_wrappers_are_seen_through(model, tmp_path, out):
    model = adapted(model)
    expected = contents(converted(model, tmp_path / "bare.gguf"))
    apply_activation_checkpointing(model, check_fn=lambda it: type(it).__name__ == "LlamaMLP")
    layers = model.get_base_model().model.layers
    layers[0] = torch.compile(layers[0], backend="eager")
    parallel = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
    assert contents(converted(torch.compile(parallel, backend="eager"), out)) == expected


def test_nothing_is_changed_kept_or_left_on_disk(base, tmp_path, out, monkeypatch):
    model = adapted(tiny.load(base), use_dora=True, lora_dropout=0.1, trainable_token_indices=TRAINED).train()
    model.config.architectures = model.config.dtype = None
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def state():
        tensors = [
            (name, it.dtype, it.requires_grad, it.data_ptr(), it.detach().numpy().tobytes())
            for name, it in model.state_dict(keep_vars=True).items()
        ]
        settings = model.config.to_dict(), model.generation_config.to_dict(), model.peft_config["default"].to_dict()
        modes = [it.training for it in model.modules()], torch.is_grad_enabled()
        return tensors, settings, modes, model.get_model_status(), torch.get_rng_state().tolist()

    def note_size(*_):
        sizes.append(sum(path.stat().st_size for path in scratch.rglob("*")))

    before, sizes = state(), []
    converted(model, out, progress=note_size)
    assert state() == before
    assert 0 < max(sizes) < out.stat().st_size / 10 and not any(scratch.iterdir())
    weight = weakref.ref(model.get_base_model().model.norm.weight)
    model = None
    gc.collect()
    assert weight() is None


def test_fused_experts_are_read_where_they_lie(tmp_path):
    held = HeldModel(tiny.load(families.build("qwen3_moe", tmp_path)))
    places = {it.untyped_storage().data_ptr() for it in held.model.parameters()}
    tensors = stored_form(held.model, held.state(held.parts))
    assert any(tensor.name.endswith("experts.1.up_proj.weight") for tensor in tensors)
    assert {tensor.storage.tensor.values().untyped_storage().data_ptr() for tensor in tensors} == places


def test_a_model_on_another_device(tmp_path, out):
    folder, lora = families.build("qwen3_moe", tmp_path), tmp_path / "lora.gguf"
    command = [sys.executable, "-m", "tests.support.in_memory", folder, out, lora]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-2000:]
    model = adapted(tiny.load(folder), target_modules=["q_proj"])
    assert contents(out) == contents(converted(model, tmp_path / "cpu.gguf", outtype="auto"))
    assert contents(lora) == contents(convert_adapter(model, tmp_path / "cpu-lora.gguf").output)
    bytes_down, uploads, copies = map(int, done.stdout.split())
    assert 1 <= bytes_down / sum(it.nbytes for it in model.parameters()) < 1.1 and uploads == copies == 0


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_offloaded_weights_are_loaded_as_they_are_needed(tmp_path, out, place):
    model = adapted(tiny.load(families.build("qwen3_moe", tmp_path)), target_modules=["q_proj"])
    expected = contents(converted(model, tmp_path / "whole.gguf"))
    if place == "cpu":
        accelerate.cpu_offload(model, torch.device("cpu"))
    else:
        accelerate.disk_offload(model, tmp_path / "offloaded", torch.device("cpu"))
    assert contents(converted(model, out)) == expected
    assert all(parameter.is_meta for parameter in model.parameters())


def test_a_qlora_is_merged_into_its_4_bit_base(clean, tmp_path, out):
    """In training mode, since bitsandbytes repacks its weights for inference on some CPUs."""
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="float32"
    )
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32, device_map="cpu")
    quantized_now = load(clean, quantization_config=settings)
    quantized_now.save_pretrained(tmp_path / "4-bit")
    for base, use_dora in ((load(tmp_path / "4-bit"), True), (quantized_now, False)):
        model = adapted(base, target_modules=["q_proj", "down_proj"], use_dora=use_dora).train()
        assert error_of(model, out) < 1e-4 < metrics.distance(tiny.logits(clean), logits_of(model))
    assert len(convert_adapter(model, out).tensors) == 8
    base.model.layers[0].mlp.up_proj.weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(Error, match=r"repacked model\.layers\.0\.mlp\.up_proj"):
        converted(model, out)


def test_calibration(clean, tmp_path, out):
    options = {"outtype": "q4_k", "calibrate": "builtin", "chunks": 1, "context": 64, "threads": 1}
    model = transformers.AutoModelForCausalLM.from_pretrained(clean)
    assert contents(converted(model, out, **options)) == contents(convert(clean, tmp_path / "q.gguf", **options).output)


def test_a_projector_takes_the_processor(tmp_path, out):
    folder = projectors.build("idefics3", tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    with pytest.raises(Error, match="processor"):
        converted(model, out, with_mmproj=True)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    options = {"with_mmproj": True, "drop_extra_tokens": True}  # the processor adds some
    found = projectors.convert_accepting(model, out, tokenizer=processor, **options)
    for each in (model, processor):
        each.save_pretrained(tmp_path / "saved/model")
    saved = projectors.convert_accepting(tmp_path / "saved/model", None, **options)
    assert len(found) == 2 and [contents(it.output) for it in found] == [contents(it.output) for it in saved]


def test_the_licence_is_the_bases_and_no_path_is_kept(base, tmp_path, out, monkeypatch):
    folder = shutil.copytree(base, tmp_path / "secret-client" / "acme")
    (folder / "README.md").write_text("---\nlicense: mit\nbase_model: org/grandparent\n---\n")
    model = adapted(tiny.load(folder))
    assert ggufs.keys(converted(model, out))["general.license"] == "mit"
    with pytest.raises(Error, match="input"):
        converted(model, folder / "model.safetensors")
    shutil.rmtree(folder)
    monkeypatch.chdir(tmp_path)
    report = convert(model, tokenizer=tiny.tokenizer(), model_name="Tuned")
    assert Path(report.output).resolve().parent == tmp_path and "Tuned" in report.output
    for path in (out, report.output, convert_adapter(model, tmp_path / "lora.gguf").output):
        assert not any(word in Path(path).read_bytes() for word in (b"secret-client", b"hf2gguf-", b"randparent"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": None}, "Give the one that it is used with as `tokenizer`"),
        ({"tokenizer": transformers.GenerationConfig()}, "not a GenerationConfig"),
        ({"resume": True}, "`resume` is not for a model in memory"),
        ({"scheduler": "tcp://127.0.0.1:1"}, "`scheduler` is not for a model in memory"),
        ({"remote": True, "revision": "main"}, "Leave out `remote` and `revision`"),
        ({"base": "org/base"}, "Leave out `base`"),
        ({"mistral_format": True}, "Leave out `mistral_format`"),
    ],
)
def test_options_that_need_files_are_refused_by_name(model, out, options, message):
    with pytest.raises(Error, match=message):
        converted(model, out, **options)


def test_other_wrong_calls(base, model, tmp_path, out):
    with pytest.raises(Error, match="no name of its own"):
        converted(model, tmp_path)
    with pytest.raises(Error, match="`tokenizer` is for a model in memory"):
        converted(base, out)
    with pytest.raises(Error, match="no model of transformers or PEFT"):
        converted(torch.nn.Sequential(model, torch.nn.Linear(2, 2)), out)
    with pytest.raises(Error, match="no torch module"):
        converted(type(model), out)
    with pytest.raises(Error, match="no active LoRA adapter"):
        convert_adapter(model, out)
    model.config.quantization_config = {"quant_method": "gptq"}
    with pytest.raises(Error, match=r"quantized by gptq.*save_pretrained"):
        converted(model, out)
    assert not out.exists()


@pytest.mark.usefixtures("process_group")
def test_weights_that_this_process_lacks_are_refused(base, out):
    with pytest.raises(Error, match="meta device"):
        converted(tiny.load(base).to("meta"), out)
    zero_3 = tiny.load(base)  # as DeepSpeed leaves a parameter that it has partitioned
    zero_3.model.norm.weight.ds_numel, zero_3.model.norm.weight.data = 128, torch.empty(0)
    second = fully_shard(adapted(tiny.load(base)), mesh=init_device_mesh("cpu", (2,)))
    first = FullyShardedDataParallel(tiny.load(base), device_id=torch.device("cpu"))
    for function, model in ((converted, zero_3), (converted, first), (converted, second), (convert_adapter, second)):
        with pytest.raises(Error, match=r"sharded.*save_model"):
            function(model, out)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"trainable_token_indices": TRAINED}, "trainable tokens"),
        ({"modules_to_save": ["norm"]}, "whole tensors"),
        ({"bias": "all"}, "whole tensors"),
        ({"target_modules": ["lm_head"]}, "no tensor to adapt"),
        ({"rows": 400}, "400 tokens, and the base has 384"),
        ({"token": "<new>"}, "new tokens <new>"),
    ],
)
def test_what_no_adapter_file_holds_is_sent_to_a_merge_that_works(model, out, settings, message):
    settings, tokenizer = dict(settings), copy.deepcopy(tiny.tokenizer())
    model.resize_token_embeddings(settings.pop("rows", tiny.VOCAB), mean_resizing=False)
    tokenizer.add_tokens(settings.pop("token", []))
    model = adapted(model, **settings)
    with pytest.raises(Error, match=f"{message}.*giving it to hf2gguf"):
        convert_adapter(model, out, tokenizer=tokenizer)
    assert error_of(model, out) < 1e-4


def test_other_methods_are_sent_to_what_works(base, out):
    model = peft.get_peft_model(tiny.load(base), peft.IA3Config(init_ia3_weights=False))
    with pytest.raises(Error, match=r"the method IA3.*merge_and_unload"):
        converted(model, out)
    model.merge_adapter()
    assert error_of(model, out) < 1e-4
    model = peft.get_peft_model(tiny.load(base), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(Error, match=r"PROMPT_TUNING.*PEFT cannot merge it either"):
        converted(model, out)
    model = with_second(adapted(tiny.load(base), use_dora=True), target_modules=["q_proj"])
    with pytest.raises(Error, match="set_adapter"):
        converted(model, out)
