"""lora2gguf, and the other commands on the files that it writes. PEFT and llama.cpp are the references."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from gguf_tools import check, requantize
from hf2gguf import Error, convert, convert_adapter, verify
from hf2gguf.cli.lora import main as lora2gguf
from tests.support import families, ggufs, libllama, metrics, tiny
from tests.support.adapters import config_only, train
from tests.support.commands import LLAMA_CPP, conforming

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = "adapter_model.safetensors"
PATTERNS = {"rank_pattern": {"q_proj": 2, r"^model\.layers\.1\.mlp\.up_proj": 9}, "alpha_pattern": {"down_proj": 30}}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj", "gate.weight"]}
KEYS = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 8.0}
A, B = ggufs.random(4, 64), ggufs.random(32, 4)
PAIR = {"blk.0.attn_q.weight.lora_a": A, "blk.0.attn_q.weight.lora_b": B}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A base, its GGUF file, an rsLoRA with patterns on all layers, the file of that, and PEFT's logits."""
    root = tmp_path_factory.mktemp("llama")
    base = tiny.build(root / "base", attention_bias=True)
    convert(base, root / "base.gguf", outtype="f32")
    targets = ["embed_tokens", "lm_head", *(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down"))]
    np.save(root / "logits", train(base, root / "adapter", target_modules=targets, r=32, use_rslora=True, **PATTERNS))
    convert_adapter(root / "adapter", root / "lora.gguf")
    return root


@pytest.fixture
def adapter(llama, tmp_path):
    return shutil.copytree(llama / "adapter", tmp_path / "adapter")


def error_of(base, lora, expected):
    assert metrics.typical_distance(libllama.logits(base, tiny.TOKENS), expected) > 0.1
    return metrics.typical_distance(libllama.logits((base, lora), tiny.TOKENS), expected)


@pytest.mark.parametrize(("outtype", "limit"), [("f32", 1e-4), ("auto", 3e-3), ("bf16", 0.02), ("q8_0", 0.02)])
def test_rslora_with_patterns_on_embedding_and_head(llama, out, outtype, limit):
    report = convert_adapter(llama / "adapter", out, outtype=outtype)
    assert error_of(llama / "base.gguf", out, np.load(llama / "logits.npy")) < limit
    assert report.file_type == ggufs.types(out)["blk.0.ffn_up.weight.lora_a"] == outtype.upper().replace("AUTO", "F16")
    assert check(out).problems == []


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("phi3", {"use_rslora": True}),
        ("gpt_neox", {}),
        ("qwen3_moe", EXPERTS | {"use_rslora": True, "rank_pattern": {r"1\..*\.down_proj": 2}}),
        ("gpt_oss", EXPERTS),
    ],
)
def test_fused_and_sparse_families_from_the_config_alone(tmp_path, out, family, settings):
    base = families.build(family, tmp_path)
    expected = train(base, tmp_path / "adapter", **settings)
    convert(base, tmp_path / "base.gguf", outtype="f32")
    convert_adapter(tmp_path / "adapter", out, base=config_only(base, tmp_path / "config"))
    assert error_of(tmp_path / "base.gguf", out, expected) < 1e-3


def test_linear_experts_of_different_ranks_and_some_without_an_update(tmp_path, out):
    """As PEFT saved them before transformers fused experts. The merged file is the reference."""
    base, adapter = families.build("mixtral", tmp_path), tmp_path / "adapter"
    train(base, adapter, target_modules=["q_proj"])
    ranks = {"0.w1": 5, "2.w1": 3, "1.w2": 5}

    def add(tensors):
        torch.manual_seed(0)
        for module, rank in ranks.items():
            name = f"base_model.model.model.layers.0.block_sparse_moe.experts.{module}"
            outputs, inputs = (128, 192) if "w2" in module else (192, 128)
            tensors[f"{name}.lora_A.weight"] = torch.randn(rank, inputs) / 8
            tensors[f"{name}.lora_B.weight"] = torch.randn(outputs, rank) / 4

    tiny.edit_tensors(adapter, add, WEIGHTS)
    tiny.edit_json(adapter / "adapter_config.json", rank_pattern={r"2\.w1": 3})
    convert(base, tmp_path / "base.gguf", outtype="f32")
    convert(adapter, tmp_path / "merged.gguf", outtype="f32")
    convert_adapter(adapter, out)
    expected = libllama.logits(tmp_path / "merged.gguf", tiny.TOKENS)
    assert metrics.distance(libllama.logits((tmp_path / "base.gguf", out), tiny.TOKENS), expected) < 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "DoRA .*cannot apply. Merge .* to hf2gguf"),
        ({"lora_bias": True}, "a LoRA bias"),
        ({"trainable_token_indices": [1]}, "trainable tokens"),
        ({"peft_type": "IA3"}, "the method IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 4}, "do not fit rank 4"),
        ({"alora_invocation_tokens": [tiny.VOCAB]}, "no token of the base"),
        ({"invocation_string": "<go>"}, "alora_invocation_tokens"),
        ({"base_model_name_or_path": "/no/such/model"}, "--base"),
    ],
)
def test_settings_that_cannot_be_applied_are_named(adapter, out, changes, message):
    tiny.edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(Error, match=message):
        convert_adapter(adapter, out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bias": "lora_only"}, r"whole tensors.*_proj\.bias.*Merge"),
        ({"modules_to_save": ["norm"]}, r"whole tensors.*norm\.weight.*Merge"),
        ({"modules_to_save": ["lm_head"]}, r"whole tensors.*lm_head\.weight.*Merge"),
        ({"rows": 400, "target_modules": ["embed_tokens"]}, "400 tokens, and the base has 384.*Merge"),
    ],
)
def test_whole_tensors_are_refused(llama, tmp_path, out, settings, message):
    train(llama / "base", tmp_path / "adapter", **settings)
    with pytest.raises(Error, match=message):
        convert_adapter(tmp_path / "adapter", out)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tie_word_embeddings": True}, "(?s)embedding that is also the head.*no tensor to adapt"),
        ({"num_hidden_layers": 1}, r"no place for the adapter's model\.layers\.1\."),
        ({"intermediate_size": 64}, r"do not fit rank 32 and the base's shape \[64, 128\]"),
    ],
)
def test_a_base_that_cannot_take_the_adapter(llama, tmp_path, out, changes, message):
    base = config_only(llama / "base", tmp_path / "config")
    tiny.edit_json(base / "config.json", **changes)
    with pytest.raises(Error, match=message):
        convert_adapter(llama / "adapter", out, base=base)


def test_weights_that_llama_cpp_passes_over_are_refused(tmp_path, out):
    train(families.build("deepseek_v3", tmp_path), tmp_path / "adapter", target_modules=["q_b_proj", "o_proj"])
    with pytest.raises(Error, match=r"deepseek2 architecture does not apply an adapter to attn_q_b.*q_b_proj.*Merge"):
        convert_adapter(tmp_path / "adapter", out)


def test_half_a_pair_is_refused(adapter, out):
    tiny.edit_tensors(adapter, lambda it: it.pop("base_model.model.lm_head.lora_B.weight"), WEIGHTS)
    with pytest.raises(Error, match="only one of A and B for lm_head"):
        convert_adapter(adapter, out)


def test_a_towers_updates_are_left_out_once_accepted(llama, adapter, out):
    tower = {f"base_model.model.model.visual.qkv.lora_{letter}.weight": torch.ones(4, 4) for letter in "AB"}
    tiny.edit_tensors(adapter, lambda it: it | tower, WEIGHTS)
    with pytest.raises(Error, match=r"left out: model\.visual\.qkv"):
        convert_adapter(adapter, out)
    convert_adapter(adapter, out, accept="adapter-towers")
    assert ggufs.keys(out)["hf2gguf.accepted.names"] == ["adapter-towers"]
    assert ggufs.shapes(out) == ggufs.shapes(llama / "lora.gguf")

    base = shutil.copytree(llama / "base", adapter.with_name("with a tower"))
    tiny.edit_tensors(base, lambda it: it | {"model.visual.qkv.weight": torch.ones(4, 4)})
    recorded, silent = (
        verify(adapter, llama / "base.gguf", base=base, lora=lora, exact_only=True).files[0]
        for lora in (out, llama / "lora.gguf")
    )
    assert recorded.passed and silent.suspects == ["adapter-towers"]


def test_an_alpha_of_zero_switches_the_adapter_off(llama, adapter, out):
    """llama.cpp would take it for a strength of 1."""
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=0, alpha_pattern={})
    convert_adapter(adapter, out)
    base = llama / "base.gguf"
    assert metrics.distance(libllama.logits((base, out), tiny.TOKENS), libllama.logits(base, tiny.TOKENS)) < 1e-6


def test_an_activated_lora_keeps_its_invocation(adapter, out):
    tiny.edit_json(adapter / "adapter_config.json", alora_invocation_tokens=[7, 9])
    convert_adapter(adapter, out)
    assert ggufs.keys(out)["adapter.alora.invocation_tokens"] == [7, 9]
    assert check(out).problems == []
    with pytest.raises(Error, match="lora2gguf"):
        convert(adapter, out)


def test_an_interrupted_adapter_is_resumed(adapter, tmp_path):
    def interrupt(done, total):
        if done > 0.8 * total:
            raise KeyboardInterrupt

    whole, resumed, shares = tmp_path / "whole.gguf", tmp_path / "resumed.gguf", []
    convert_adapter(adapter, whole)
    with pytest.raises(KeyboardInterrupt):
        convert_adapter(adapter, resumed, resume=True, progress=interrupt)
    convert_adapter(adapter, resumed, resume=True, progress=lambda done, total: shares.append(done / total))
    assert shares[0] > 0.8 and resumed.read_bytes() == whole.read_bytes()


def test_the_command_takes_the_flags_of_llama_cpps_converter(llama, adapter):
    flags = ["--outtype", "f16", "--no-lazy", "--trust-remote-code", "--base", str(llama / "base"), "--json"]
    planned = CliRunner().invoke(lora2gguf, [str(adapter), *flags, "--dry-run"])
    assert planned.exit_code == 0 and not list(adapter.glob("*.gguf"))
    written = CliRunner().invoke(lora2gguf, [str(adapter), *flags])
    (path,) = adapter.glob("*-F16-LoRA.gguf")
    for result in (planned, written):
        assert conforming(json.loads(result.stdout), "report")["size_bytes"] == path.stat().st_size
    refused = CliRunner().invoke(lora2gguf, [str(adapter), "--bigendian"])
    assert refused.exit_code == 1 and "gguf-convert-endian" in refused.stderr


@pytest.mark.sweep
def test_only_the_config_of_a_base_on_the_hub_is_downloaded(llama, hub, out):
    hub.add("org/base", llama / "base")
    hub.add("org/adapter", llama / "adapter")
    command = [sys.executable, "-c", "from hf2gguf.cli.lora import main; main()", "org/adapter", "--outfile", out]
    subprocess.run([*command, "--base", "ignored", "--base-model-id", "org/base"], env=os.environ | hub.env, check=True)
    assert ggufs.shapes(out) == ggufs.shapes(llama / "lora.gguf")
    assert hub.count(r"org/base/resolve/.*config\.json") and not hub.count("org/base/resolve/.*(safetensors|token)")


@pytest.mark.sweep
def test_a_plain_adapter_has_the_tensors_of_llama_cpps_converter(llama, tmp_path, out):
    adapter, theirs = tmp_path / "adapter", tmp_path / "theirs.gguf"
    train(llama / "base", adapter, target_modules=["embed_tokens", "q_proj", "k_proj", "down_proj", "lm_head"])
    script = [sys.executable, LLAMA_CPP / "convert_lora_to_gguf.py"]
    subprocess.run([*script, adapter, "--base", llama / "base", "--outfile", theirs], check=True, capture_output=True)
    convert_adapter(adapter, out)
    assert ggufs.shapes(out) == ggufs.shapes(theirs)
    assert all(np.array_equal(ggufs.blocks(out, name), ggufs.blocks(theirs, name)) for name in ggufs.shapes(out))
    assert ggufs.keys(out)["adapter.lora.alpha"] == ggufs.keys(theirs)["adapter.lora.alpha"]
    assert verdict_on(llama, theirs, adapter).passed


def test_neither_a_model_nor_an_input_is_taken(llama, adapter):
    with pytest.raises(Error, match=r"has no adapter_config\.json"):
        convert_adapter(llama / "base")
    before = (adapter / WEIGHTS).read_bytes()
    with pytest.raises(Error):
        convert_adapter(adapter, adapter / WEIGHTS)
    assert (adapter / WEIGHTS).read_bytes() == before


@pytest.mark.parametrize(
    ("tensors", "keys", "message"),
    [
        (PAIR, {"general.type": "model"}, "general.type is not 'adapter'"),
        (PAIR, {"adapter.type": "control_vector"}, "adapter.type is not 'lora'"),
        (PAIR, {"adapter.lora.alpha": 8}, "not a finite F32"),
        (PAIR, {"adapter.alora.invocation_tokens": [1]}, "not an array of U32"),
        ({}, {}, "no lora_a or lora_b"),
        (PAIR | {"output.weight.lora_a": A}, {}, "lack the other tensor"),
        (PAIR | {"blk.0.attn_q.weight.lora_a": A.T.copy()}, {}, "which are no pair"),
        (PAIR | {"blk.0.attn_q.bias": A[0]}, {}, "neither lora_a nor lora_b"),
        (PAIR | {"output_norm.weight": A[0]}, {}, "passes over the norms"),
        ({name.replace("attn_q", "attn_kv_b"): it for name, it in PAIR.items()}, {}, "does not apply"),
    ],
)
def test_check_fails_a_broken_adapter(tmp_path, tensors, keys, message):
    assert check(ggufs.write(tmp_path / "right.gguf", PAIR, keys=KEYS)).passed
    (problem,) = check(ggufs.write(tmp_path / "broken.gguf", tensors, keys=KEYS | keys)).problems
    assert message in problem


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_requant_gives_an_adapter_another_type(llama, out, kind):
    requantize(llama / "lora.gguf", out, type=kind)
    assert ggufs.types(out)["blk.0.ffn_up.weight.lora_b"] == kind.upper()
    assert error_of(llama / "base.gguf", out, np.load(llama / "logits.npy")) < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [({"type": "nvfp4"}, "global scale"), ({"split_max_tensors": 8}, "one file"), ({"type": "q4_k_m"}, "mix")],
)
def test_requant_refuses_what_llama_cpp_would_not_read(llama, out, options, message):
    with pytest.raises(Error, match=message):
        requantize(llama / "lora.gguf", out, **options)


def verdict_on(llama, lora, source=None):
    report = verify(source or llama / "adapter", llama / "base.gguf", lora=lora, chunks=1, context=32, threads=1)
    return report.files[0]


def test_verify_passes_a_right_adapter(llama, out):
    convert_adapter(llama / "adapter", out, outtype="bf16")
    verdict = verdict_on(llama, out)
    assert verdict.problems == [] and verdict.divergence.mean_kld < 1e-3


def test_verify_fails_an_adapter_that_ignores_rslora(llama, adapter, out):
    tiny.edit_json(adapter / "adapter_config.json", use_rslora=False)
    convert_adapter(adapter, out)
    problems = verdict_on(llama, out).problems
    assert "token_embd.weight is not the source's" in problems[0] and "KL divergence" in problems[-1]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", EXPERTS),
        ("gpt_oss", EXPERTS),
        ("gemma2", {}),
        ("laguna", {"target_modules": r".*shared_experts\.up_proj"}),
    ],
)
def test_verify_passes_other_families(tmp_path, out, family, settings):
    train(families.build(family, tmp_path), tmp_path / "adapter", **settings)
    convert(tmp_path / "model", tmp_path / "base.gguf", outtype="f16")
    convert_adapter(tmp_path / "adapter", out, outtype="f16")
    assert verdict_on(tmp_path, out).problems == []


@pytest.mark.sweep
def test_verify_names_one_missing_pair_and_one_slightly_wrong(llama, adapter, out):
    def spoil(tensors):
        tensors["base_model.model.model.layers.1.self_attn.k_proj.lora_B.weight"] *= 1.03
        return {name: it for name, it in tensors.items() if "layers.0.self_attn.q_proj" not in name}

    tiny.edit_tensors(adapter, spoil, WEIGHTS)
    convert_adapter(adapter, out)
    assert verdict_on(llama, out).suspects == ["blk.0.attn_q.weight", "blk.1.attn_k.weight"]


@pytest.mark.sweep
def test_verify_compares_the_invocation(llama, adapter, out):
    tiny.edit_json(adapter / "adapter_config.json", alora_invocation_tokens=[7, 9])
    convert_adapter(adapter, out)
    assert verdict_on(llama, out, adapter).passed
    assert verdict_on(llama, llama / "lora.gguf", adapter).suspects == ["adapter.alora.invocation_tokens"]


@pytest.mark.sweep
def test_verify_fails_a_file_that_is_no_adapter_of_this_base(llama, tmp_path):
    assert "is no adapter" in verdict_on(llama, llama / "base.gguf").problems[0]
    foreign = ggufs.write(tmp_path / "foreign.gguf", PAIR, keys=KEYS)
    assert "has the shape [32, 64], and the base's [128, 128]" in verdict_on(llama, foreign).problems[0]


def test_verify_needs_the_adapters_folder(llama):
    for source, message in (("base", r"has no adapter_config\.json"), ("base.gguf", "is a file")):
        with pytest.raises(Error, match=message):
            verdict_on(llama, llama / "lora.gguf", llama / source)
