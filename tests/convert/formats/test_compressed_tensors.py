"""compressed-tensors beyond one linear layer under its own name.

`data/experts` holds a layer's experts as llm-compressor saved them, with every 21st row of its own dequantization.
"""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from hf2gguf import Error, convert
from tests.support import ggufs, packers, tiny
from tests.support.commands import ROOT
from tests.support.samples import NAME, SAMPLES, install, true_values

EXPERTS = ROOT / "tests/data/experts"
STACKS = [f"blk.0.ffn_{name}_exps.weight" for name in ("gate", "up", "down")]
SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 32}
SHAPE |= {"num_local_experts": 3, "num_experts_per_tok": 2}
SETTINGS = {
    "qwen3_moe": {"moe_intermediate_size": 64, "norm_topk_prob": True},
    "gpt_oss": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3}},
}
# The type that `auto` gives, and prec_a4 of gate, up and down.
EXPECTED = {
    "qwen3_moe-nvfp4": ("NVFP4", [True] * 3),
    "qwen3_moe-w4a16-asym": ("Q4_1", [None] * 3),
    "qwen3_moe-fp8": ("F32", [None] * 3),  # its codes are cast to floats
    "gpt_oss-mxfp4a16": ("MXFP4", [False] * 3),
    "granitemoe-nvfp4": ("NVFP4", [True] * 3),
    "mixtral-nvfp4": ("NVFP4", [True] * 3),
    "mixtral-mxfp4-mixed": ("MXFP4", [True, True, False]),  # only targets under the loaded names tell these apart
}
NO_GROUPS = {"config_groups": None}


def float_model(folder, kind):
    return tiny.build(folder, kind, **SHAPE | SETTINGS.get(kind, {}))


def install_experts(folder, sample, change=lambda parts: parts):
    path = EXPERTS / f"{sample}.safetensors"
    parts = load_file(path)
    values = parts.pop("values").numpy()
    replaced = re.compile(r"(\.experts\.|put_linear)(?!.*bias)")
    tiny.edit_tensors(folder, lambda old: {it: old[it] for it in old if not replaced.search(it)} | change(parts))
    with safe_open(path, "pt") as file:
        tiny.edit_json(folder / "config.json", quantization_config=json.loads(file.metadata()["quantization_config"]))
    return values


def expert_values(folder, out):
    convert(folder, out, outtype="f32", requantize=True)
    return np.stack([ggufs.values(out, name).reshape(3, 64, 64) for name in STACKS])


def types_and_tags(folder, out):
    written = {tensor.name: tensor for tensor in convert(folder, out, outtype="f32").tensors}
    return {written[name].type for name in STACKS}, [written[name].prec_a4 for name in STACKS]


@pytest.mark.parametrize("sample", EXPECTED)
def test_llm_compressors_experts(tmp_path, out, sample):
    folder, plain = float_model(tmp_path / "moe", sample.partition("-")[0]), tmp_path / "plain.gguf"
    convert(folder, plain, outtype="f32")
    expected = install_experts(folder, sample)
    rounding = 2**-8 if "nvfp4" in sample else 1e-6  # the library dequantizes NVFP4 to BF16
    assert np.allclose(expert_values(folder, out)[:, :, ::21], expected, rtol=rounding, atol=0)
    for name in ggufs.types(plain).keys() - STACKS:  # such as gpt-oss's biases, which stay interleaved
        assert np.array_equal(ggufs.values(out, name), ggufs.values(plain, name))
    assert types_and_tags(folder, out) == ({EXPECTED[sample][0]}, EXPECTED[sample][1])


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("shape", [(1,), (3,), (3, 2)])
def test_each_projection_of_each_expert_gets_its_global_scales(tmp_path, out, shape, is_flat):
    scales = 2.0 ** torch.arange(np.prod(shape)).reshape(shape)

    def change(parts):
        for name, tensor in parts.items():
            if "gate_up" in name and "global" in name:
                parts[name] = scales * (3 if "input" in name else 1)
            elif is_flat and tensor.ndim == 3:
                parts[name] = tensor.flatten(0, 1)
        return parts

    folder, stacked = float_model(tmp_path / "moe", "qwen3_moe"), tmp_path / "stacked.gguf"
    install_experts(folder, "qwen3_moe-nvfp4")
    convert(folder, stacked)
    install_experts(folder, "qwen3_moe-nvfp4", change)
    convert(folder, out)
    assert all(np.array_equal(ggufs.blocks(out, name), ggufs.blocks(stacked, name)) for name in STACKS)
    for name, expected in zip(("gate", "up"), scales.reshape(len(scales), -1).expand(3, 2).T.numpy(), strict=True):
        assert np.array_equal(ggufs.values(out, f"blk.0.ffn_{name}_exps.scale").ravel(), 1 / expected)
        assert np.allclose(ggufs.values(out, f"blk.0.ffn_{name}_exps.input_scale").ravel(), 1 / (3 * expected))


def test_scales_beside_experts_that_were_never_compressed_are_not_applied(tmp_path, out):
    folder = float_model(tmp_path / "moe", "qwen3_moe")
    gate_up, down = ggufs.random(3, 128, 64), ggufs.random(3, 64, 64)
    weights = {"gate_up_proj": torch.from_numpy(gate_up), "down_proj": torch.from_numpy(down)}
    install_experts(
        folder, "qwen3_moe-fp8", lambda parts: {it: weights.get(it.split(".")[-1], parts[it]) for it in parts}
    )
    assert np.array_equal(expert_values(folder, out), [gate_up[:, :64], gate_up[:, 64:], down])


@pytest.mark.parametrize(
    ("part", "shape", "message"),
    [
        ("gate_up_proj.weight_global_scale", (5,), "one number for each matrix"),
        ("novices", (1, 64), r"no place for .*novices"),
    ],
)
def test_parts_that_fit_no_expert_are_refused(tmp_path, out, part, shape, message):
    folder = float_model(tmp_path / "moe", "qwen3_moe")
    install_experts(
        folder, "qwen3_moe-nvfp4", lambda it: it | {f"model.layers.0.mlp.experts.{part}": torch.ones(shape)}
    )
    with pytest.raises(Error, match=message):
        convert(folder, out)


def test_float_codes_with_their_inputs_first_are_refused(tmp_path, out):
    def turned(parts):
        return {name: it.mT.contiguous() if it.ndim == 3 else it for name, it in parts.items()}

    folder = float_model(tmp_path / "moe", "gpt_oss")
    install_experts(folder, "qwen3_moe-fp8", turned)
    with pytest.raises(Error, match="without repack_moe"):
        convert(folder, out)


@pytest.mark.parametrize("sample", sorted(path.stem for path in SAMPLES.glob("ct-*")))
def test_with_no_groups_the_tensors_give_the_scheme(folder, out, sample):
    expected = install(folder, sample, **NO_GROUPS)
    assert np.allclose(true_values(folder, out), expected, rtol=1e-6, atol=1e-8)
    tag = next(tensor.prec_a4 for tensor in convert(folder, out, dry_run=True).tensors if tensor.name == NAME)
    assert tag == {"ct-nvfp4": True, "ct-nvfp4a16": False, "ct-mxfp4": False}.get(sample)


def test_with_no_groups_odd_scales_are_refused(folder, out):
    install(folder, "ct-w4a16", lambda parts: parts.update(weight_scale=torch.ones(128, 3)), **NO_GROUPS)
    with pytest.raises(Error, match="fit no usual scheme"):
        convert(folder, out)


def mxfp4_group(target, activations=None, **weights):
    weights = {"num_bits": 4, "type": "float", "group_size": 32} | weights
    return {"targets": [target], "weights": weights, "input_activations": activations}


@pytest.mark.parametrize(
    ("target", "other", "a4"),
    [
        ("model.language_model.layers.0.self_attn.v_proj", mxfp4_group("Linear"), True),
        ("re:.*attention.wv$", mxfp4_group("Linear"), True),  # Mistral's name
        ("re:.*qkv_proj$", mxfp4_group("Linear"), True),  # vLLM's
        ("re:.*qkv_proj$", mxfp4_group(r"re:.*\.v_proj$"), False),
        ("re:.*unheard_of$", mxfp4_group("Linear", num_bits=8), True),  # no other group fits the tensors
        ("re:.*unheard_of$", mxfp4_group("re:.*nor_this$"), False),
    ],
)
def test_the_group_of_a_module_that_has_other_names(folder, out, target, other, a4):
    install(folder, "ct-mxfp4", config_groups={"a": mxfp4_group(target, {"num_bits": 4}), "b": other})
    assert next(tensor.prec_a4 for tensor in convert(folder, out, dry_run=True).tensors if tensor.name == NAME) is a4


@pytest.mark.parametrize("key", ["quantization", "quantization_config"])
def test_in_mistrals_params(tmp_path, out, key):
    folder, expected = tiny.build(tmp_path / "hf", "mistral", sliding_window=None), tmp_path / "expected.gguf"
    packers.quantize(folder, packers.PACKERS["ct nvfp4a16"])
    convert(folder, expected)
    names = {"model.embed_tokens": "tok_embeddings", "lm_head": "output", "model.": "", "self_attn": "attention"}
    names |= {"mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    names |= {f"{letter}_proj": f"w{letter}" for letter in "qkvo"}

    def as_mistral_stores(tensors):
        for name in list(tensors):
            tensor = tensors.pop(name)
            if re.search("[qk]_proj", name) and tensor.ndim == 2:
                tensor = tensor.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2).contiguous()
            for old, new in names.items():
                name = name.replace(old, new)
            tensors[name] = tensor

    tiny.edit_tensors(folder, as_mistral_stores)
    shutil.move(folder / "model.safetensors", folder / "consolidated.safetensors")
    params = {"dim": 128, "n_layers": 2, "hidden_dim": 192, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 384}
    tiny.edit_json(folder / "params.json", **params, norm_eps=1e-6, **{key: packers.PACKERS["ct nvfp4a16"].config})
    (folder / "config.json").unlink()
    convert(folder, out)
    assert ggufs.types(out) == ggufs.types(expected) and ggufs.types(out)[NAME] == "NVFP4"
    assert all(np.array_equal(ggufs.blocks(out, it), ggufs.blocks(expected, it)) for it in ggufs.types(out))
