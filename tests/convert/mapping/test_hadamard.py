"""Hadamard-folded checkpoints and files, against the model as it was before folding."""

import numpy as np
import peft
import pytest
import torch

from gguf_tools import Error, check, edit, requantize
from gguf_tools.container.reader import read_gguf
from gguf_tools.container.values import Kind, array, natural
from gguf_tools.planning.plan import Plan, kept
from gguf_tools.tensors.from_gguf import sources_of
from gguf_tools.writing.write_plan import write_plans
from hf2gguf import calibrate, convert, convert_adapter, verify
from hf2gguf.text.chunks import BUILT_IN_TEXT
from tests.support import families, ggufs, libllama, metrics, packers, tiny
from tests.support.hadamard import BLOCK, PROJECTIONS, fold
from tests.support.matrices import SAMPLE

KEY = "prism.hadamard."


def with_keys(source, target, **keys):
    """A copy with other Hadamard keys. None removes one."""
    file = read_gguf(source)
    metadata = file.header.metadata | {KEY + key: value for key, value in keys.items()}
    tensors = [kept(name, tensor) for name, tensor in sources_of(file).items()]
    write_plans([{target: Plan({key: value for key, value in metadata.items() if value}, tensors)}])
    return target


def error_of(path, plain):
    return metrics.typical_distance(libllama.logits(path, tiny.TOKENS), tiny.logits(plain))


@pytest.mark.parametrize("name", ["llama", "mistral", "mixtral", "qwen3_moe", "qwen3_5_moe_text", "qwen3_next"])
def test_a_folded_checkpoint_computes_what_it_did_before_folding(name, tmp_path, out):
    folder = families.build(name, tmp_path)
    plain = fold(folder, PROJECTIONS + r"|\.w\d\.weight")
    for options in ({}, {"fuse_qkv": True, "fuse_gate_up_exps": True}):
        convert(folder, out, outtype="f32", **options)
        assert error_of(out, plain) < metrics.FLOAT_LIMIT
        assert check(out).passed
    assert verify(folder, out, **SAMPLE).passed


def test_packed_weights_stay_packed(tmp_path, out):
    folder = tiny.build(tmp_path / "model")
    fold(folder, embedding=False, signed=False)
    convert(packers.quantize(folder, packers.PACKERS["nvfp4"]), floats := tmp_path / "floats.gguf", outtype="f32")
    convert(folder, out, outtype="f32")
    assert ggufs.types(out)["blk.0.ffn_down.weight"] == "NVFP4"
    assert metrics.typical_distance(libllama.logits(out, tiny.TOKENS), libllama.logits(floats, tiny.TOKENS)) < 0.03


def test_parts_are_fused_only_if_all_or_none_are_folded(tmp_path, out):
    folder = tiny.build(tmp_path / "model")
    plain = fold(folder, r"0\.self_attn\.q_proj|1\.self_attn")
    report = convert(folder, out, outtype="f32", fuse_qkv=True)
    assert [it.code for it in report.diagnostics] == ["not-fused"]
    assert "blk.1.attn_qkv.weight" in ggufs.keys(out)[f"{KEY}weight_names"]
    assert error_of(out, plain) < metrics.FLOAT_LIMIT


@pytest.mark.parametrize(
    ("name", "pattern", "changes", "message"),
    [
        ("qwen2", PROJECTIONS, {}, "qwen2 architecture does not run"),
        ("qwen3_moe", r"mlp\.gate\.weight", {}, "does not rotate the input of blk.0.ffn_gate_inp"),
        ("qwen3_moe", r"experts\.0\.down", {}, "all of blk.0.ffn_down_exps.weight or of none"),
        ("llama", "^$", {}, "at least one"),
        ("llama", PROJECTIONS, {"tensors": [{"name": "model.layers.9.mlp.up_proj.weight", "axis": -1}]}, "lacks"),
        ("llama", PROJECTIONS, {"tensors": [{"name": "lm_head.weight", "axis": 0}]}, "axis"),
        ("llama", PROJECTIONS, {"signs": {"128": [1] * 128}}, "no signs for the rows"),
        ("llama", PROJECTIONS, {"signs": {"128": [2] * 128}}, "values of 1 and -1"),
        ("llama", PROJECTIONS, {"schema_version": 4}, "schema_version"),
        ("llama", PROJECTIONS, {"schema_version": 3, "tied_output": True}, "tied_output"),
        ("mistral", PROJECTIONS, {"schema_version": 2, "tied_output": False}, "tied_output"),
    ],
)
def test_a_folding_that_llama_cpp_cannot_run_is_refused(name, pattern, changes, message, tmp_path, out):
    folder = families.build(name, tmp_path)
    fold(folder, pattern, **changes)
    with pytest.raises(Error, match=message):
        convert(folder, out)
    assert not out.exists()


def test_folded_mtp_layers_go_into_a_file_of_their_own(tmp_path, out):
    folder = families.build("qwen3_5_text", tmp_path)
    families.add_mtp("qwen3_5_text", folder)
    plain = fold(folder)
    with pytest.raises(Error, match="--no-mtp"):
        convert(folder, out)
    convert(folder, out, outtype="f32", no_mtp=True)
    assert error_of(out, plain) < metrics.FLOAT_LIMIT
    assert verify(folder, out, **SAMPLE).passed
    convert(folder, head := tmp_path / "mtp.gguf", mtp=True)
    assert {name.split(".")[1] for name in ggufs.keys(head)[f"{KEY}weight_names"]} == {"2", "weight"}


def test_an_adapter_is_applied_by_llama_cpp_and_not_merged(tmp_path, out):
    folder = tiny.build(tmp_path / "model")
    settings = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.load(folder), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    fold(folder)
    with pytest.raises(Error, match="not merged into Hadamard"):
        convert(tmp_path / "adapter", out, base=folder)
    convert(folder, out, outtype="f32")
    convert_adapter(tmp_path / "adapter", lora := tmp_path / "lora.gguf", base=folder, outtype="f32")
    expected = adapted(torch.tensor([tiny.TOKENS])).logits[0].detach().numpy()
    assert metrics.distance(libllama.logits((out, lora), tiny.TOKENS), expected) < metrics.FLOAT_LIMIT


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    """A folded checkpoint with a tied head, its file, and the checkpoint from before."""
    folder = tiny.build(tmp_path_factory.mktemp("folded") / "model", tie_word_embeddings=True, num_hidden_layers=3)
    plain = fold(folder)
    convert(folder, path := folder.with_name("folded.gguf"), outtype="f32")
    return folder, path, plain


def test_verify_sees_keys_that_are_lost_or_wrong(folded, tmp_path, out):
    folder, path, _ = folded
    keys = ggufs.keys(path)
    lost = ggufs.without(path, tmp_path / "lost.gguf", *(key for key in keys if key.startswith(KEY)))
    report = verify(folder, lost, **SAMPLE)
    assert not report.passed and report.files[0].divergence.mean_kld > 0.1
    fewer = with_keys(path, tmp_path / "a.gguf", weight_names=array(Kind.STRING, keys[f"{KEY}weight_names"][1:]))
    unsigned = with_keys(path, tmp_path / "b.gguf", sign_mode=natural("identity"))
    for wrong in (lost, fewer, unsigned):
        for source in (folder, path):
            assert f"{KEY}* keys do not rotate" in verify(source, wrong, exact_only=True).model_dump_json()


@pytest.mark.parametrize(
    "keys",
    [
        {"version": natural(1)},
        {"version": None},
        {"block_size": natural(48)},
        {"block_size": natural(128)},
        {"block_size": natural("32")},
        {"axis": natural("output")},
        {"weight_names": array(Kind.STRING, ["blk.7.ffn_up.weight"])},
        {"weight_names": array(Kind.STRING, ["blk.0.attn_norm.weight"])},
        {"sign_values": array(Kind.INT32, [1])},
        {"inverse_weight_names": None},
    ],
)
def test_check_fails_the_keys_that_llama_cpp_refuses(keys, folded, tmp_path):
    wrong = with_keys(folded[1], tmp_path / "wrong.gguf", **keys)
    assert "hadamard" in check(wrong, data=False).problems[0].lower()
    with pytest.raises(ValueError, match="Failed to load"):
        libllama.logits(wrong, tiny.TOKENS)
    with pytest.raises(Error, match=r"(?i)hadamard"):
        calibrate(wrong, tmp_path / "imatrix.gguf", text="self", **SAMPLE)


def test_an_edit_keeps_the_keys_and_pruning_renumbers_them(folded, tmp_path, out):
    _, path, plain = folded
    with pytest.raises(Error, match=KEY):
        edit(path, out, override_kv={f"{KEY}sign_mode": "identity"})
    convert(plain, whole := tmp_path / "plain.gguf", outtype="f32")
    requantize(whole, expected := tmp_path / "expected.gguf", prune_layers=[1])
    requantize(path, out, prune_layers=[1])
    assert (
        metrics.distance(libllama.logits(out, tiny.TOKENS), libllama.logits(expected, tiny.TOKENS))
        < metrics.FLOAT_LIMIT
    )


@pytest.mark.parametrize(("name", "weight"), [("mistral", "ffn_down"), ("qwen3_5_moe_text", "ssm_out")])
def test_importance_is_that_of_the_rotated_inputs(name, weight, tmp_path, out):
    folder = families.build(name, tmp_path)
    plain = fold(folder)
    convert(folder, out, outtype="f32")
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)
    for label, source in {"checkpoint": folder, "file": out, "plain": plain}.items():
        calibrate(source, tmp_path / f"{label}.gguf", text=text, **SAMPLE)

    def sums(label, module):
        return ggufs.values(tmp_path / f"{label}.gguf", f"{module}.weight.in_sum2").ravel()

    for module in (f"blk.0.{weight}", "blk.1.attn_output"):
        np.testing.assert_allclose(sums("file", module), sums("checkpoint", module), rtol=1e-3)
        assert not np.allclose(sums("file", module), sums("plain", module), rtol=0.1)
    # A rotation keeps the sum of each block.
    in_file, before = (sums(label, "blk.1.attn_output").reshape(-1, BLOCK).sum(1) for label in ("file", "plain"))
    np.testing.assert_allclose(in_file, before, rtol=1e-3)


def test_error_feedback_lowers_the_error_of_a_folded_file(folded, tmp_path, out):
    folder, path, _ = folded
    sample = {"chunks": 8, "context": 128, "threads": 1}
    requantize(path, rounded := tmp_path / "rounded.gguf", type="q4_0")
    requantize(path, out, type="q4_0", calibrate=BUILT_IN_TEXT, **sample)
    with_feedback, without = (verify(folder, it, **sample).files[0].divergence.mean_kld for it in (out, rounded))
    assert with_feedback < 0.8 * without


def test_a_budget_on_text_that_the_folded_model_generates(folded, out):
    _, path, plain = folded
    requantize(path, out, target_bpw=8, calibrate="self", chunks=2, context=32, threads=1)
    assert error_of(out, plain) < 0.05
