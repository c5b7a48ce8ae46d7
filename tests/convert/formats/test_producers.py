"""Quark 0.13, torchao 0.18 and mlx-lm 0.32.

A sample is one weight as its producer wrote it, with every ninth row of the producer's own dequantization. The two
`mlx-moe` files are whole models, with every eighth position's logits: MLX's own, or for `nvfp4` those of its
dequantized weights in transformers.
"""

import json
import shutil
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from gguf_tools.container.types import BY_NAME
from gguf_tools.storage.inputs import InputFile
from hf2gguf import Error, convert
from hf2gguf.checkpoint.safetensors import parse_safetensors, read_safetensors
from tests.support import ggufs, libllama, metrics, tiny
from tests.support.commands import ROOT

SAMPLES = ROOT / "tests/data/producers"
MODULE, NAME = "model.layers.0.mlp.up_proj", "blk.0.ffn_up.weight"
# The type that `auto` gives, prec_a4, and the scales beside the weight.
EXPECTED = {
    "mlx-1bit": ("Q4_1", None, ""),
    "mlx-2bit": ("Q4_1", None, ""),
    "mlx-3bit": ("Q4_1", None, ""),
    "mlx-4bit": ("Q4_1", None, ""),
    "mlx-5bit": ("Q5_1", None, ""),
    "mlx-6bit": ("BF16", None, ""),
    "mlx-8bit": ("BF16", None, ""),
    "mlx-mxfp4": ("MXFP4", False, ""),
    "mlx-mxfp8": ("BF16", None, ""),
    "mlx-nvfp4": ("NVFP4", False, ""),
    "quark-fp8-kv": ("F8_E4M3", None, "scale input_scale"),
    "quark-mixed": ("F8_E4M3", None, "scale input_scale"),
    "quark-mxfp4": ("MXFP4", True, ""),
    "quark-mxfp4-fp8": ("MXFP4", False, ""),
    "quark-mxfp4-weight-only": ("MXFP4", False, ""),
    "quark-nvfp4": ("NVFP4", True, "scale input_scale"),
    "quark-nvfp4-weight-only": ("NVFP4", False, "scale"),
    "quark-ptpc-fp8": ("BF16", None, ""),
    "torchao-fp8-block": ("BF16", None, ""),
    "torchao-fp8-row": ("BF16", None, ""),
    "torchao-fp8-tensor": ("F8_E4M3", None, "scale"),
    "torchao-mxfp4": ("MXFP4", True, ""),
    "torchao-mxfp8": ("BF16", None, ""),
    "torchao-nvfp4-dynamic": ("NVFP4", True, "scale"),
    "torchao-nvfp4-plain": ("NVFP4", True, "scale"),
    "torchao-nvfp4-static": ("NVFP4", True, "scale input_scale"),
    "torchao-nvfp4-unscaled": ("NVFP4", False, ""),
    "torchao-nvfp4-weight-only": ("NVFP4", False, "scale"),
}


def read(sample):
    with safe_open(SAMPLES / f"{sample}.safetensors", "pt") as file:
        return load_file(SAMPLES / f"{sample}.safetensors"), file.metadata()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def build(model_type, shape):
        *count, rows, columns = shape
        settings = {"hidden_size": columns, "intermediate_size": rows}
        if count:  # the sample is their down projection
            widths = dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"), columns)
            settings = widths | {"hidden_size": rows, "head_dim": 32, "num_local_experts": 2, "num_experts_per_tok": 1}
            settings |= {"norm_topk_prob": True} if model_type == "qwen3_moe" else {}
        folder, save = tmp_path_factory.mktemp("built"), {"save_original_format": False}
        return tiny.build(folder, model_type, dtype=torch.bfloat16, save=save, num_hidden_layers=1, **settings)

    return build


@pytest.fixture
def install(built, tmp_path):
    """Gives a tiny model that holds a sample, and the sample's values."""

    def installed(sample, change=lambda parts, metadata: None, model_type="llama", **settings):
        parts, metadata = read(sample)
        base = built(model_type, tuple(json.loads(metadata["shape"])))
        folder = shutil.copytree(base, tmp_path / "model", dirs_exist_ok=True)
        values, config = parts.pop("values").numpy(), json.loads(metadata["quantization_config"]) | settings
        change(parts, metadata)
        tensors = load_file(base / "model.safetensors")
        kept = {key: it for key, it in tensors.items() if not key.endswith((f"{MODULE}.weight", "experts.down_proj"))}
        save_file(kept | parts, folder / "model.safetensors", metadata)
        tiny.edit_json(folder / "config.json", quantization_config=config)
        if sample.startswith("mlx"):
            tiny.edit_json(folder / "config.json", quantization=config)
        return folder, values

    return installed


@pytest.fixture
def small_jobs(monkeypatch):
    """So that jobs begin inside the tiles of swizzled scales."""
    monkeypatch.setattr("gguf_tools.tensors.sources.JOB_BYTES", 20000)


@pytest.mark.parametrize("sample", EXPECTED)
def test_the_producers_values(install, out, sample, small_jobs):
    folder, expected = install(sample)
    kind, a4, scales = EXPECTED[sample]
    report = convert(folder, out)
    tensors = {tensor.name: tensor for tensor in report.tensors}
    assert (tensors[NAME].type, tensors[NAME].prec_a4) == (kind, a4)
    assert not [it for it in report.diagnostics if it.code.startswith("unknown")]
    assert {name.split(".")[-1] for name in tensors if ".ffn_up." in name} == {"weight", *scales.split()}
    if kind.startswith(("Q", "MX")):
        found = gguf.dequantize(ggufs.blocks(out, NAME), gguf.GGMLQuantizationType(BY_NAME[kind].id))
        assert np.allclose(found[::9], expected, rtol=1e-6, atol=1e-8)
    convert(folder, out, outtype="f32", requantize=True)
    assert np.allclose(ggufs.values(out, NAME)[::9], expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("model_type", "kind"), [("qwen3_moe", "NVFP4"), ("llama4_text", "BF16")])
def test_torchaos_fused_experts(install, out, model_type, kind, small_jobs):
    """Llama 4's are stored with inputs first, so their groups run along the outputs."""
    folder, expected = install(f"torchao-nvfp4-{model_type}", model_type=model_type)
    name = "blk.0.ffn_down_exps.weight"
    assert next(tensor.type for tensor in convert(folder, out).tensors if tensor.name == name) == kind
    convert(folder, out, outtype="f32", requantize=True)
    assert np.allclose(ggufs.values(out, name).reshape(-1, expected.shape[1])[::9], expected, rtol=1e-6, atol=1e-8)


def test_a_streamed_torchao_file_has_the_same_tensors():
    file = InputFile.at(SAMPLES / "torchao-nvfp4-static.safetensors")
    assert parse_safetensors(file) == read_safetensors(file)


@pytest.mark.parametrize("sample", ["mlx-moe-mixed", "mlx-moe-nvfp4"])
def test_a_whole_mlx_model_in_llama_cpp(tmp_path, out, sample):
    tensors, metadata = read(sample)
    expected, folder = tensors.pop("logits").numpy(), tmp_path / "model"
    tiny.tokenizer().save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(metadata["config"])
    convert(folder, out, outtype="f32", requantize=True)
    assert metrics.distance(libllama.logits(out, tiny.TOKENS)[7::8], expected) < metrics.FLOAT_LIMIT
    convert(folder, out)
    assert ggufs.types(out)["token_embd.weight"] == {"mlx-moe-mixed": "Q4_1", "mlx-moe-nvfp4": "NVFP4"}[sample]
    assert metrics.distance(libllama.logits(out, tiny.TOKENS)[7::8], expected) < 0.03  # its activations have 8 bits


@pytest.mark.parametrize(
    ("sample", "stored", "name"),
    [
        ("quark-nvfp4", f"{MODULE}.input_scale_2", "blk.0.ffn_up.input_scale"),
        ("quark-fp8-kv", f"{MODULE}.input_scale", "blk.0.ffn_up.input_scale"),
        ("quark-fp8-kv", "model.layers.0.self_attn.k_proj.output_scale", "blk.0.attn_k.k_scale"),
        ("quark-fp8-kv", "model.layers.0.self_attn.v_proj.output_scale", "blk.0.attn_v.v_scale"),
        ("torchao-nvfp4-static", f"{MODULE}._weight_act_per_tensor_scale", "blk.0.ffn_up.input_scale"),
    ],
)
def test_input_and_cache_scales_are_kept(install, out, sample, stored, name):
    convert(install(sample)[0], out)
    assert ggufs.values(out, name).item() == read(sample)[0][stored].item()


def test_only_the_scales_of_an_fp8_cache_are_kept(install, out):
    int8 = {"output_tensors": {"dtype": "int8", "qscheme": "per_tensor"}}
    convert(install("quark-fp8-kv", kv_cache_quant_config={"*_proj": int8})[0], out)
    assert "blk.0.attn_k.k_scale" not in ggufs.types(out)


def test_quarks_nvfp4_without_its_input_scale_is_weight_only(install, out):
    folder, _ = install("quark-nvfp4", lambda parts, _: parts.pop(f"{MODULE}.input_scale_2"))
    assert next(tensor.prec_a4 for tensor in convert(folder, out).tensors if tensor.name == NAME) is False


@pytest.mark.parametrize("sample", ["mlx-4bit", "mlx-nvfp4", "quark-nvfp4-weight-only", "torchao-mxfp4"])
def test_a_missing_or_cut_part_is_refused(install, out, sample):
    for key, tensor in read(sample)[0].items():
        changes = [lambda parts, _, key=key: parts.pop(key)]
        if tensor.ndim:
            changes.append(lambda parts, _, key=key: parts.update({key: parts[key][:8]}))
        for change in changes if key != "values" else ():
            with pytest.raises(Error, match=MODULE):
                convert(install(sample, change)[0], out)


@pytest.mark.parametrize(
    ("sample", "settings", "message"),
    [
        ("quark-amdfp4", {}, "Quark's fp4 per_group 16 with e5m3 scales is not supported"),
        ("quark-mxfp4", {"export": {"weight_format": "fake_quantized"}}, "'fake_quantized' is not supported"),
        ("quark-mxfp4", {"algo_config": [{"name": "rotation", "online_r1_rotation": True}]}, "r1_rotation rotates"),
        ("quark-mxfp4", {"algo_config": {"name": "rotation", "r4": True}}, "r4 rotates activations"),
        ("quark-mxfp4", {"algo_config": [{"name": "awq"}, {"name": "svdquant"}]}, "'svdquant' is not supported"),
        ("quark-mxfp4", {"layer_quant_config": {"*.mlp.*": {}}}, "leaves it unquantized"),
        ("torchao-int8", {}, "torchao's Int8Tensor of I8 .* is not supported"),
        ("mlx-4bit", {"mode": "ternary"}, "mode 'ternary' is not supported"),
        ("mlx-4bit", {MODULE: {"bits": 4, "mode": "nf4"}}, "mode 'nf4' is not supported"),
        ("mlx-4bit", {MODULE: {"bits": 4, "rotation": "hadamard"}}, "rotates activations"),
    ],
)
def test_other_schemes_are_refused_by_name(install, out, sample, settings, message):
    with pytest.raises(Error, match=message):
        convert(install(sample, **settings)[0], out)


def test_torchaos_file_needs_its_metadata(install, out):
    with pytest.raises(Error, match="lost the metadata"):
        convert(install("torchao-mxfp4", lambda _, metadata: metadata.pop("tensor_names"))[0], out)


def test_torchaos_pickles_are_refused_by_name(folder, out):
    (folder / "model.safetensors").unlink()
    torch.save({}, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    saved = (folder / "pytorch_model.bin").read_bytes()
    (folder / "pytorch_model.bin").write_bytes(saved.replace(b"}q\x00.", b"ctorchao.quantization\nFloat8Tensor\n.", 1))
    with pytest.raises(Error, match="torchao's pickled tensors"):
        convert(folder, out)
