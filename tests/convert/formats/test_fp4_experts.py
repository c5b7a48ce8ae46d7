"""The FP4 experts of Inkling 2 and MiMo. Our own packers stand in for theirs, and llama.cpp's converter checks them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from gguf_tools import check
from hf2gguf import Error, convert
from tests.support import families, ggufs, libllama, metrics, packers, tiny
from tests.support.commands import LLAMA_CPP, ROOT

INKLING = ("inkling2_text", "inkling2_loop_text")
MIMO = "mimo_v2_flash published"
FP4_LAYER = 1  # the one that the loop runs twice
NVFP4_GROUP = {
    "weight_transform": "nvfp4_nearest",
    "weight_scale_format": "amax_denominator",
    "weight_block_shape": [1, 16],
    "required_activation_quantization": {"format": "nvfp4_e2m1", "amax_type": "per_token"},
}
MXFP8_GROUP = {"weight_transform": "mxfp8_nearest", "weight_block_shape": [32, 32]}


def nvfp4_by_amax(weight):
    parts, values = packers.nvfp4(weight)
    scales = {"amax": parts["weight_scale_2"] * 1536, "outer_scale_denominator": torch.tensor([1536.0])}
    return {"weight": parts["weight"], "scale": parts["weight_scale"], **scales}, values


def mxfp8(weight):
    exponents = (weight.unflatten(-1, (-1, 32)).abs().amax(-1) / 448).log2().ceil()
    spread = exponents.exp2().repeat_interleave(32, -1)
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "scale": (exponents + 127).to(torch.uint8)}, codes.float() * spread


def packed_inkling(name, tmp_path):
    """The checkpoint as it is published, and its float twin."""
    folder = families.build(name, tmp_path)
    twin, decoded = shutil.copytree(folder, tmp_path / "twin"), {}

    def pack(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            parts, decoded[key] = (nvfp4_by_amax if f"layers.{FP4_LAYER}." in key else mxfp8)(tensors[key])
            tensors |= {key if part == "weight" else f"{key}_{part}": it for part, it in parts.items()}

    tiny.edit_tensors(folder, pack)
    tiny.edit_tensors(twin, lambda tensors: tensors | decoded)
    in_fp4 = [key for key in decoded if f"layers.{FP4_LAYER}." in key]
    groups = [NVFP4_GROUP | {"tensors": in_fp4}, MXFP8_GROUP | {"tensors": sorted(decoded.keys() - in_fp4)}]
    tiny.edit_json(folder / "hf_quant_config.json", quant_method="inkling2", model={"parameter_groups": groups})
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    return folder, twin


def packed_mimo(tmp_path):
    folder = families.build(MIMO, tmp_path)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "store_dtype": "mxfp4", "mxfp4_block_size": 32}
    twin = packers.quantize(folder, packers.Packer(packers.mxfp4, "MXFP4", config), lambda key, _: ".experts." in key)
    later_keys = {"attention_projection_layout": "split", "moe_router_dtype": "bfloat16", "vision_model_type": "mimovl"}
    tiny.edit_json(folder / "config.json", **later_keys)
    return folder, twin


@pytest.mark.parametrize("name", INKLING)
def test_inklings_experts_give_transformers_logits(name, tmp_path, out):
    folder, twin = packed_inkling(name, tmp_path)
    expected = tiny.logits(twin)
    convert(folder, out, outtype="f32", requantize=True)
    assert metrics.distance(libllama.logits(out, tiny.TOKENS), expected) < metrics.FLOAT_LIMIT
    convert(folder, out, outtype="f32")
    assert [ggufs.types(out)[f"blk.{FP4_LAYER}.ffn_{it}_exps.weight"] for it in ("gate_up", "down")] == ["NVFP4"] * 2
    assert metrics.distance(libllama.logits(out, tiny.TOKENS), expected) < 0.03  # its activations have 8 bits
    assert ggufs.w4a8(out) == [] and check(out).problems == []


def test_inklings_side_file_is_enough_and_decides_the_activations(tmp_path, out):
    folder, _ = packed_inkling(INKLING[0], tmp_path)
    tiny.edit_json(folder / "config.json", "quantization_config")
    model = json.loads((folder / "hf_quant_config.json").read_text())["model"]
    model["parameter_groups"][0]["required_activation_quantization"] = None
    tiny.edit_json(folder / "hf_quant_config.json", "quant_method", model=model)
    convert(folder, out)
    assert ggufs.w4a8(out) == [f"blk.{FP4_LAYER}.ffn_{it}_exps.weight" for it in ("down", "gate_up")]
    tiny.edit_json(folder / "hf_quant_config.json", model={"parameter_groups": []})
    with pytest.raises(Error, match="does not list it as packed"):
        convert(folder, out)


@pytest.mark.parametrize("value", [0.0, -1.0])
def test_a_bad_denominator_is_refused(tmp_path, out, value):
    folder, _ = packed_inkling(INKLING[0], tmp_path)
    tiny.edit_tensors(folder, lambda it: it | {key: torch.tensor([value]) for key in it if "denominator" in key})
    with pytest.raises(Error, match="outer_scale_denominator is negative or not finite"):
        convert(folder, out)


def test_mimos_experts_give_transformers_logits(tmp_path, out):
    folder, twin = packed_mimo(tmp_path)
    assert not [each for each in convert(folder, out, outtype="f32").diagnostics if each.code.endswith("-key")]
    assert ggufs.types(out)["blk.1.ffn_down_exps.weight"] == "MXFP4" and len(ggufs.w4a8(out)) == 3
    assert metrics.distance(libllama.logits(out, tiny.TOKENS), families.expected(MIMO, twin)) < 0.03
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.edit_json(folder / "config.json", quantization_config=settings | {"mxfp4_block_size": 16})
    with pytest.raises(Error, match="mxfp4_block_size"):
        convert(folder, out)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [INKLING[0], MIMO])
def test_the_experts_match_llama_cpps(name, tmp_path, out):
    folder, _ = packed_mimo(tmp_path) if name == MIMO else packed_inkling(name, tmp_path)
    convert(folder, out, outtype="f32")
    command = [sys.executable, ROOT / "tests/support/upstream_converter.py", LLAMA_CPP]
    subprocess.run(command, input=str(folder), text=True, check=True)
    theirs = folder / "upstream.gguf"
    stacks = [key for key in ggufs.types(theirs) if "_exps" in key]
    assert len(stacks) >= 3
    for stack in stacks:
        assert np.array_equal(ggufs.values(out, stack), ggufs.values(theirs, stack))
    if name == MIMO:  # it repacks those, and dequantizes Inkling 2's
        assert np.array_equal(*(ggufs.blocks(path, stacks[0]) for path in (out, theirs)))
