import json
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gguf_tools import requantize
from hf2gguf import Error, convert
from tests.support import families, ggufs, libllama, metrics, packers, tiny
from tests.support.commands import CHECKPOINTS, conforming

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def logit_error(path, checkpoint):
    expected = np.load(checkpoint / "expected.npz")
    return metrics.distance(libllama.logits(path, expected["tokens"]), expected["logits"])


@pytest.mark.parametrize("checkpoint", sorted(CHECKPOINTS.glob("modelopt-*")), ids=lambda path: path.name)
@pytest.mark.parametrize("options", [{}, {"fp8_as_q8": True}, {"outtype": "f32", "requantize": True}], ids=str)
def test_llama_cpp_gives_the_producers_logits(checkpoint, options, out):
    expected = json.loads((checkpoint / "expected.json").read_text())
    convert(checkpoint, out, **options)
    assert logit_error(out, checkpoint) < (1e-4 if "requantize" in options else expected["max_logit_error"])
    assert ggufs.w4a8(out) == ([] if "requantize" in options else expected["prec_a4_false"])
    conforming(json.loads((checkpoint / "hf_quant_config.json").read_text()), "modelopt-config")


def test_stacked_experts_keep_their_bits_and_scales(out):
    checkpoint = CHECKPOINTS / "modelopt-qwen3moe-mixed"
    convert(checkpoint, out)
    stored = load_file(checkpoint / "model.safetensors")
    blocks = ggufs.blocks(out, "blk.0.ffn_up_exps.weight")
    for expert, found in enumerate(gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4).reshape(4, 256, 256)):
        module = f"model.layers.0.mlp.experts.{expert}.up_proj."
        codes = stored[module + "weight"].numpy()
        values = E2M1[np.stack([codes & 15, codes >> 4], -1)].reshape(256, 256)
        assert np.array_equal(found, values * stored[module + "weight_scale"].float().numpy().repeat(16, 1))
        assert ggufs.values(out, "blk.0.ffn_up_exps.scale")[expert] == stored[module + "weight_scale_2"]
        assert ggufs.values(out, "blk.0.ffn_up_exps.input_scale")[expert] == stored[module + "input_scale"]


def test_kv_scales_and_fp8_stay_unless_asked(mixed, out):
    assert "FP8" in convert(mixed, out).runtime_requirements[0]
    assert ggufs.types(out)["blk.0.attn_q.weight"] == "F8_E4M3"
    convert(mixed, out, fp8_as_q8=True)
    assert ggufs.types(out)["blk.0.attn_q.weight"] == "Q8_0" and "blk.0.attn_q.scale" not in ggufs.types(out)

    checkpoint = CHECKPOINTS / "modelopt-qwen3-nvfp4-kv"
    convert(checkpoint, out)
    stored = load_file(checkpoint / "model.safetensors")["model.layers.1.self_attn.v_proj.v_scale"]
    assert ggufs.values(out, "blk.1.attn_v.v_scale") == [stored]
    convert(checkpoint, out, fp8_as_q8=True)
    assert not any(name.endswith("v_scale") for name in ggufs.types(out))


@pytest.mark.parametrize("removed", ["config.json", "hf_quant_config.json"])
def test_either_config_is_enough(mixed, out, removed):
    convert(mixed, out)
    both = out.read_bytes()
    if removed == "config.json":
        tiny.edit_json(mixed / removed, "quantization_config")
    else:
        (mixed / removed).unlink()
    convert(mixed, out)
    assert out.read_bytes() == both


def set_layers(folder, layers, default="MIXED_PRECISION"):
    tiny.edit_json(folder / "config.json", "quantization_config")
    entries = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    tiny.edit_json(folder / "hf_quant_config.json", quantization={"quant_algo": default, "quantized_layers": entries})


def calibrate_all(folder):
    """Give each NVFP4 weight an input_scale, so that only the config can make it weight-only."""

    def add(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale_2")]:
            tensors.setdefault(name.replace("weight_scale_2", "input_scale"), torch.tensor(1.0))

    tiny.edit_tensors(folder, add)


def test_the_nearest_parent_decides(mixed, out):
    calibrate_all(mixed)
    layers = {"model.language_model.layers.0.self_attn": "FP8", "model.layers.1.mlp": "w4a16_nvfp4"}
    set_layers(mixed, layers | {"model.layers.1.mlp.up_proj": "NVFP4"}, "NVFP4")
    convert(mixed, out)
    assert ggufs.w4a8(out) == ["blk.1.ffn_down.weight", "blk.1.ffn_gate.weight"]


def test_one_weight_only_expert_bars_its_stack(tmp_path, out):
    folder = shutil.copytree(CHECKPOINTS / "modelopt-qwen3moe-mixed", tmp_path / "moe")
    calibrate_all(folder)
    layers = {f"model.layers.{layer}.self_attn": "FP8" for layer in (0, 1)}
    set_layers(folder, layers | {"model.layers.0.mlp.experts.2.up_proj": "W4A16_NVFP4"}, "NVFP4")
    convert(folder, out)
    assert ggufs.w4a8(out) == ["blk.0.ffn_up_exps.weight"]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"model.layers.0.self_attn": "FP8", "model.layers.7.mlp": "NVFP4"}, "layers.7.mlp, which matches no module"),
        ({"model.layers.0.self_attn": "NVFP4"}, "q_proj: quantized_layers says NVFP4"),
        ({"model.layers.0.self_attn": "FP8", "model.embed_tokens": "FP8"}, "embed_tokens is FP8, but it holds floats"),
        ({"model.layers.0.self_attn": "FP9"}, "'FP9' is not supported; the nearest is FP8"),
    ],
)
def test_a_config_that_contradicts_the_tensors_is_refused(mixed, out, layers, message):
    set_layers(mixed, layers, "NVFP4")
    with pytest.raises(Error, match=message):
        convert(mixed, out)


@pytest.mark.parametrize("value", [None, float("nan"), float("inf")])
def test_a_global_scale_is_never_assumed(mixed, out, value):
    name = "model.layers.0.mlp.up_proj.weight_scale_2"
    tiny.edit_tensors(mixed, lambda it: it.pop(name) if value is None else it.update({name: torch.tensor(value)}))
    with pytest.raises(Error, match=r"layers\.0\.mlp\.up_proj: its weight_scale_2"):
        convert(mixed, out)


def test_tags_can_be_overridden_on_both_commands(mixed, out):
    convert(mixed, out, prec_a4={"*": True, "blk.0.ffn_up": False})
    assert ggufs.w4a8(out) == ["blk.0.ffn_up.weight"]
    requantize(out, retagged := out.with_name("retagged.gguf"), prec_a4={"ffn_up": True})
    assert ggufs.w4a8(retagged) == []
    assert "blk.0.ffn_up.weight" in ggufs.keys(retagged)["general.tensor_extra.name"]  # a chosen W4A4 is listed
    with pytest.raises(Error, match="no tensor that is written as FP4"):
        convert(mixed, out, prec_a4={"token_embd": False})


def test_requantizing_folds_each_scale_once(mixed, out):
    convert(mixed, out)
    report = requantize(out, again := out.with_name("again.gguf"), type="q8_0", keep=["output"])
    assert "already quantized" in report.warnings[0]
    assert [name for name in ggufs.types(again) if "scale" in name] == ["output.scale"]
    assert ggufs.w4a8(again) == ["output.weight"]
    assert logit_error(again, mixed) < 0.03


def test_outtype_leaves_packed_weights_packed(mixed, out):
    convert(mixed, out, outtype="q5_k")
    found = ggufs.types(out)
    names = ("token_embd", "blk.0.ffn_up", "blk.0.attn_q", "output_norm")
    assert [found[f"{name}.weight"] for name in names] == ["Q5_K", "NVFP4", "F8_E4M3", "F32"]


def test_a_listed_convolution_is_floats(tmp_path, out):
    folder = families.build("lfm2", tmp_path)
    twin = packers.quantize(folder, packers.PACKERS["mxfp4"])
    set_layers(folder, {"model.layers.0.conv.conv": "NVFP4"}, "W4A16_MXFP4")
    convert(folder, out, outtype="f32", requantize=True)
    assert metrics.distance(libllama.logits(out, tiny.TOKENS), tiny.logits(twin)) < metrics.FLOAT_LIMIT
    set_layers(folder, {"model.layers.0.conv.in_proj": "NVFP4"}, "W4A16_MXFP4")
    with pytest.raises(Error, match="in_proj is NVFP4, but it holds floats"):
        convert(folder, out)


def test_the_keys_that_modelopt_writes_are_known(mixed, out):
    convert(mixed, out)
    before = out.read_bytes()
    own = {
        "kv_cache_quant_algo": "MIXED_PRECISION",
        "kv_cache_quantized_layers": {"model.layers.0.self_attn": {"quant_algo": "FP8_K_NVFP4_V"}},
        "kv_cache_schema_version": 1,
        "kv_cache_deployment_supported": False,
        "lora_rank": 32,
    }
    ggml = {"quant_algo": "Q8_0", "effective_bits": 8.5, "group_size": 32, "packing": "ggml", "block_payload_bytes": 34}
    inline = json.loads((mixed / "config.json").read_text())["quantization_config"]
    inline["config_groups"] |= {
        "ggml": ggml,
        "svd": {"has_zero_point": False, "pre_quant_scale": True, "lora_rank": 32},
    }
    sparse = {"config_groups": {}, "producer": {"name": "modelopt", "version": "0.49.0"}}
    tiny.edit_json(mixed / "config.json", quantization_config=inline | own, sparse_attention_config=sparse)
    side = json.loads((mixed / "hf_quant_config.json").read_text())["quantization"]
    tiny.edit_json(mixed / "hf_quant_config.json", quantization=side | own)
    assert not [each for each in convert(mixed, out).diagnostics if each.code.endswith("-key")]
    assert out.read_bytes() == before


def add_cache_scales(folder, value=0.25):
    """Under `k_proj` and `v_proj` of every attention, whatever its matmuls are called."""

    def add(tensors):
        blocks = {found[0] for name in tensors if (found := re.match(r".*?\d\.(self_)?(attn|attention)\.", name))}
        tensors |= {f"{block}{it}_proj.{it}_scale": torch.tensor(value) for block in blocks for it in "kv"}

    tiny.edit_tensors(folder, add)


KEEP_CACHE_SCALES = ("gpt2", "phi3")


@pytest.mark.parametrize("name", families.sample(*KEEP_CACHE_SCALES, "deepseek_v3"))
def test_cache_scales_change_no_familys_result(name, tmp_path, out):
    folder = families.build(name, tmp_path)
    expected = families.expected(name, folder)
    add_cache_scales(folder)
    convert(folder, out, outtype="f32")
    assert metrics.distance(families.found(name, out), expected) < families.limit(name)
    if name in KEEP_CACHE_SCALES:
        assert ggufs.values(out, "blk.1.attn_k.k_scale") == ggufs.values(out, "blk.1.attn_v.v_scale") == [0.25]


@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_a_cache_scale_that_would_give_nan_is_left_out(folder, out, value):
    add_cache_scales(folder, value)
    assert "kv-scales-left-out" in [each.code for each in convert(folder, out).diagnostics]
    assert not any("scale" in name for name in ggufs.types(out))
