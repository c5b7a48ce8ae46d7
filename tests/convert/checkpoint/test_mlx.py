"""mlx-lm's unquantized saves. `as_mlx_saves` makes the changes that its `sanitize` methods make."""

import re

import pytest
import torch

from hf2gguf import Error, convert
from hf2gguf.text.chunks import BUILT_IN_TEXT
from tests.support import families, libllama, metrics, tiny

NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
NEMOTRON_NAMES = {"up_proj": "fc1", "down_proj": "fc2"}
NORMS = (".input_layernorm.weight", ".post_attention_layernorm.weight", "model.norm.weight")
NORMS += (".q_norm.weight", ".k_norm.weight")
CHANGED = [
    "mixtral",
    "granitemoe",
    "granitemoeshared",
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "nemotron_h",
    "nemotron_h moe",
    "gemma4_text moe",
    "gpt2",
    "lfm2",
    "glm4_moe",
    "gpt_oss",
    "minimax_m2",
    "llama4_text",
    "deepseek_v2",
    "deepseek_v3",
]


def fused_experts(name, key, tensor):
    block, _, part = key.removesuffix(".weight").rpartition(".")
    suffix = "bias" if part.endswith("_bias") else "weight"
    if name.startswith(("llama4", "gpt_oss")):
        tensor = tensor.mT if suffix == "weight" else tensor
    else:
        block = f"{block}.switch_glu" if name.startswith("gemma4") else f"{block.removesuffix('.experts')}.switch_mlp"
    if part.startswith(("down", "output")):
        return {f"{block}.down_proj.{suffix}": tensor}
    gate, up = (tensor[:, ::2], tensor[:, 1::2]) if name == "gpt_oss" else tensor.chunk(2, 1)
    return {f"{block}.gate_proj.{suffix}": gate, f"{block}.up_proj.{suffix}": up}


def as_mlx_saves(name, tensors):
    saved = {}
    for key, tensor in tensors.items():
        if match := re.fullmatch(r"(.*)\.experts\.(\d+)\.(\w+)\.weight", key):
            block, _, part = match.groups()
            count = sum(it.startswith(f"{block}.experts.") and it.endswith(f".{part}.weight") for it in tensors)
            parts = [tensors[f"{block}.experts.{index}.{part}.weight"] for index in range(count)]
            renamed = (NEMOTRON_NAMES if "nemotron" in name else NAMES).get(part, part)
            saved[f"{block}.switch_mlp.{renamed}.weight"] = torch.stack(parts)
        elif re.search(r"experts\.(gate_up|down)_proj|moe\.(in|out)put_linear", key) and "shared" not in key:
            saved |= fused_experts(name, key, tensor)
        elif name == "deepseek_v3" and "kv_b_proj" in key:
            keys, values = tensor.unflatten(0, (4, -1)).split([32, 48], 1)
            saved |= {key.replace("kv_b_proj", "embed_q"): keys.mT, key.replace("kv_b_proj", "unembed_out"): values}
        elif re.search(r"(conv1d|conv\.conv|c_attn|c_proj|c_fc)\.weight", key):
            saved[key] = tensor.mT
        else:
            saved[key] = tensor + int(name.startswith(("qwen3_next", "qwen3_5")) and key.endswith(NORMS))
    return {key: tensor.contiguous().clone() for key, tensor in saved.items()}


@pytest.mark.parametrize("name", CHANGED)
def test_the_logits_are_the_originals(name, tmp_path, out):
    folder = families.build(name, tmp_path)
    expected = tiny.logits(folder)
    tiny.edit_tensors(folder, lambda tensors: as_mlx_saves(name, tensors))
    convert(folder, out, outtype="f32")
    assert metrics.distance(libllama.logits(out, tiny.TOKENS), expected) < metrics.FLOAT_LIMIT


def test_falcon_h1_with_folded_multipliers_is_refused(tmp_path, out):
    folder = families.build("falcon_h1", tmp_path)
    tiny.edit_tensors(folder, lambda tensors: as_mlx_saves("falcon_h1", tensors))
    with pytest.raises(Error, match="MLX has folded Falcon-H1's multipliers"):
        convert(folder, out)


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "mixtral", "granitemoe"])
def test_calibration_runs_the_model_as_it_was(name, tmp_path, out):
    folder = families.build(name, tmp_path)
    options = {"outtype": "q8_0", "calibrate": BUILT_IN_TEXT, "chunks": 1, "context": 64}
    convert(folder, original := tmp_path / "original.gguf", **options)
    tiny.edit_tensors(folder, lambda tensors: as_mlx_saves(name, tensors))
    convert(folder, out, **options)
    assert metrics.typical_distance(libllama.logits(out, tiny.TOKENS), libllama.logits(original, tiny.TOKENS)) < 0.05
