"""Adapters on files that --transform has changed. llama.cpp and PEFT are the references."""

import numpy as np
import pytest

from gguf_tools import check, edit, requantize
from gguf_tools.checking.adapter_scales import SCALES_KEY
from hf2gguf import Error, convert, convert_adapter, verify
from hf2gguf.options import SourceOptions
from hf2gguf.verifying.adapter import examine_adapter, open_adapted
from tests.support import families, ggufs, libllama, metrics, tiny
from tests.support.adapters import train
from tests.support.commands import invoke
from tests.support.headers import with_keys
from tests.support.transforms import uneven_importance

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUICK = {"chunks": 1, "context": 32, "threads": 1}
EXPERTS = {"target_modules": ["v_proj", "o_proj"], "target_parameters": ["gate_up_proj", "down_proj", "gate.weight"]}


def prepared(root, base, transforms, **settings):
    """Write the base as it is and with each transform, and an adapter for each file. Gives PEFT's logits."""
    expected = train(base, root / "adapter", lora_alpha=20, **settings)
    convert(base, root / "none.gguf", outtype="f32")
    convert_adapter(root / "adapter", root / "lora-none.gguf")
    matrix = uneven_importance(root / "none.gguf", root / "matrix.gguf")
    for name in transforms:
        convert(base, root / f"{name}.gguf", outtype="f32", transform=name, imatrix=matrix)
        convert_adapter(root / "adapter", root / f"lora-{name}.gguf", text_model=root / f"{name}.gguf")
    return expected


def logits(root, model, adapter):
    return libllama.logits((root / f"{model}.gguf", root / f"lora-{adapter}.gguf"), tiny.TOKENS)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    root = tmp_path_factory.mktemp("llama")
    base = tiny.build(root / "base", attention_bias=True, mlp_bias=True)
    targets = ["lm_head", *(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down"))]
    np.save(root / "logits", prepared(root, base, ["scale", "hadamard"], target_modules=targets))
    sums = {f"blk.0.attn_{it}.weight": np.exp(4 * ggufs.random(1, 128)) for it in "qkv"}
    other = ggufs.write_importance(root / "other-matrix.gguf", sums)
    convert(base, root / "other.gguf", outtype="f32", transform="scale", imatrix=other)
    convert(base, root / "auto.gguf", outtype="q8_0", transform="auto", imatrix=root / "matrix.gguf")
    convert_adapter(root / "adapter", root / "lora-auto.gguf", text_model=root / "auto.gguf")
    return root


@pytest.mark.parametrize("transform", ["scale", "hadamard"])
def test_a_fitted_adapter_gives_the_logits_of_the_plain_pair(llama, transform):
    found = logits(llama, transform, transform)
    assert metrics.distance(found, logits(llama, "none", "none")) < metrics.FLOAT_LIMIT
    assert metrics.distance(found, np.load(llama / "logits.npy")) < metrics.FLOAT_LIMIT


def test_a_file_that_is_both_scaled_and_rotated(llama):
    """`auto` does nothing to floats, so the adapter is held to the error that Q8_0 has without one."""
    assert check(llama / "auto.gguf").transform.steps == ["scale", "hadamard"]
    plain, quantized = (libllama.logits(llama / f"{it}.gguf", tiny.TOKENS) for it in ("none", "auto"))
    fitted, unfitted = (
        metrics.distance(logits(llama, "auto", it), logits(llama, "none", "none")) for it in ("auto", "none")
    )
    assert fitted < 2 * metrics.distance(quantized, plain) < unfitted


@pytest.mark.parametrize(
    ("model", "adapter", "fault"),
    [
        ("scale", "none", "made for the unscaled model"),
        ("other", "scale", "fitted to other channel scales"),
        ("none", "scale", "are not scaled"),
        ("hadamard", "scale", "are not scaled"),
        ("hadamard", "none", None),
        ("scale", "scale", None),
    ],
)
def test_gguf_check_fails_just_the_pairs_that_llama_cpp_gets_wrong(llama, model, adapter, fault):
    error = metrics.distance(logits(llama, model, adapter), np.load(llama / "logits.npy"))
    report = check(llama / f"lora-{adapter}.gguf", text_model=llama / f"{model}.gguf")
    if fault:
        (problem,) = report.problems
        assert error > 0.05 and fault in problem and "lora2gguf's --text-model" in problem
    else:
        assert error < metrics.FLOAT_LIMIT and report.passed


@pytest.mark.parametrize(("family", "settings"), [("phi3", {}), ("qwen3_moe", EXPERTS)])
def test_fused_tensors_and_experts(tmp_path, family, settings):
    expected = prepared(tmp_path, families.build(family, tmp_path), ["scale"], **settings)
    assert metrics.typical_distance(logits(tmp_path, "scale", "scale"), expected) < metrics.FLOAT_LIMIT
    assert metrics.typical_distance(logits(tmp_path, "scale", "none"), expected) > 0.05


@pytest.mark.parametrize("model", ["none", "hadamard"])
def test_a_base_without_scales_changes_nothing(llama, out, model):
    convert_adapter(llama / "adapter", out, text_model=llama / f"{model}.gguf")
    assert out.read_bytes() == (llama / "lora-none.gguf").read_bytes()


def test_an_adapter_of_the_embedding(llama, tmp_path, out):
    """An embedding that is not the head is neither scaled nor rotated, so the plain adapter fits."""
    expected = train(llama / "base", tmp_path / "adapter", target_modules=["embed_tokens"])
    convert_adapter(tmp_path / "adapter", out, text_model=llama / "scale.gguf")
    assert SCALES_KEY not in ggufs.keys(out)
    for model in (llama / "scale.gguf", llama / "hadamard.gguf"):
        assert check(out, text_model=model).passed
        assert metrics.distance(libllama.logits((model, out), tiny.TOKENS), expected) < metrics.FLOAT_LIMIT


def test_a_plain_adapter_on_rotated_experts_and_a_rotated_tied_head(tmp_path):
    settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
    expected = prepared(
        tmp_path,
        tiny.build(tmp_path / "base", "qwen3_moe", tie_word_embeddings=True, **settings),
        ["hadamard"],
        **EXPERTS,
    )
    assert ggufs.keys(tmp_path / "hadamard.gguf")["prism.hadamard.tied_output"]
    assert check(tmp_path / "lora-none.gguf", text_model=tmp_path / "hadamard.gguf").passed
    assert metrics.typical_distance(logits(tmp_path, "hadamard", "none"), expected) < metrics.FLOAT_LIMIT


def test_gguf_verify(llama, tmp_path, out):
    invoke("lora2gguf", llama / "adapter", out, "--text-model", llama / "scale.gguf", "--outtype", "q8_0")
    base = edit(llama / "scale.gguf", tmp_path / "base.gguf", override_kv={"general.name": "Renamed"}).output
    other, scaled = verify(llama / "adapter", [llama / "other.gguf", base], lora=out, **QUICK).files
    assert scaled.problems == [] and "other channel scales" in other.problems[0]


def test_the_updates_are_compared_under_the_scales_that_the_adapter_names(llama, tmp_path, out):
    source, bases = open_adapted(llama / "adapter", SourceOptions()), [llama / "none.gguf", llama / "scale.gguf"]
    requantize(llama / "lora-scale.gguf", halved := tmp_path / "f16.gguf", type="f16")
    with_keys(llama / "lora-none.gguf", out, {SCALES_KEY: ggufs.keys(halved)[SCALES_KEY]})
    assert examine_adapter(halved, source, bases, 1).differences == []
    assert "is not the source's" in examine_adapter(out, source, bases, 1).differences[0].text


def test_a_text_model_that_the_adapter_cannot_fit_is_refused(llama, tmp_path, out):
    plain, scaled = llama / "none.gguf", llama / "scale.gguf"
    files = {
        "its architecture is qwen2": with_keys(
            plain, tmp_path / "a.gguf", {"general.architecture": "qwen2", "qwen2.embedding_length": 128}
        ),
        "its block_count is 1, not 2": requantize(plain, tmp_path / "b.gguf", prune_layers=[1]).output,
        "in a fused tensor": convert(llama / "base", tmp_path / "c.gguf", fuse_qkv=True).output,
        "has the shape": convert(tiny.build(tmp_path / "wide", intermediate_size=256), tmp_path / "d.gguf").output,
        "keys are malformed": with_keys(scaled, tmp_path / "e.gguf", {"hf2gguf.transform.table": None}),
        "is not a text model": llama / "lora-none.gguf",
    }
    for message, file in files.items():
        with pytest.raises(Error, match=message):
            convert_adapter(llama / "adapter", out, text_model=file)
    assert not out.exists()
    with pytest.raises(Error, match="input"):
        convert_adapter(llama / "adapter", scaled, text_model=scaled, overwrite=True)
