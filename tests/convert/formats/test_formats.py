"""Each sample is one layer as its producer wrote it, with every ninth row of the producer's own dequantization."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gguf_tools.container.types import BY_NAME
from hf2gguf import Error, convert
from hf2gguf.formats.base import FORMATS, Format
from hf2gguf.formats.gptq import Gptq
from tests.support import ggufs, libllama, metrics, packers, tiny
from tests.support.samples import MODULE, NAME, SAMPLES, install, true_values

# The type that `auto` gives, and prec_a4.
EXPECTED = {
    "autoround-4bit": ("Q4_0", None),
    "autoround-2bit-asym": ("Q4_1", None),
    "autoround-3bit-asym": ("Q4_1", None),
    "autoround-8bit-asym": ("BF16", None),
    "autoround-nvfp4": ("NVFP4", True),
    "autoround-nvfp4-as-ct": ("NVFP4", True),
    "autoround-mxfp4": ("MXFP4", True),
    "autoround-mxfp8": ("BF16", None),
    "autoround-e5m3": ("BF16", None),
    "autoround-fp8": ("F8_E4M3", None),
    "autoround-fp8-block": ("BF16", None),
    "awq-4bit": ("Q4_1", None),
    "gptq-2bit": ("Q4_0", None),
    "gptq-3bit": ("Q4_0", None),
    "gptq-4bit": ("Q4_0", None),
    "gptq-4bit-asym": ("Q4_1", None),
    "gptq-8bit": ("Q8_0", None),
    "bnb-int8": ("Q8_0", None),
    "bnb-nf4-dq": ("BF16", None),
    "bnb-fp4-128": ("BF16", None),
    "bnb-nf4-bf16-storage": ("BF16", None),
    "ct-fp8-block": ("BF16", None),
    "ct-fp8-channel": ("BF16", None),
    "ct-fp8-tensor-kv": ("F8_E4M3", None),
    "ct-mixed": ("BF16", None),
    "ct-mxfp4": ("MXFP4", True),
    "ct-nvfp4": ("NVFP4", True),
    "ct-nvfp4a16": ("NVFP4", False),
    "ct-w4a16": ("Q4_0", None),
    "ct-w4a16-asym": ("Q4_1", None),
    "ct-w8a16-channel": ("Q8_0", None),
    "ct-w8a8": ("Q8_0", None),
    "modelopt-fp8-block": ("BF16", None),
    "modelopt-fp8-channel": ("BF16", None),
    "modelopt-fp8-kv": ("F8_E4M3", None),
    "modelopt-mxfp4": ("MXFP4", True),
    "modelopt-mxfp8": ("BF16", None),
    "modelopt-nvfp4": ("NVFP4", True),
    "modelopt-nvfp4-awq": ("NVFP4", True),
    "modelopt-w4a16-nvfp4": ("NVFP4", False),
    "modelopt-w4a8-nvfp4": ("NVFP4", False),
    "modelopt-w8a16": ("Q8_0", None),
    "modelopt-w4a16-awq": ("Q4_0", None),
}


def test_every_sample_has_a_row():
    assert {path.stem for path in SAMPLES.glob("*.safetensors")} == set(EXPECTED)


@pytest.mark.parametrize("sample", EXPECTED)
def test_the_producers_values(folder, out, sample, monkeypatch):
    monkeypatch.setattr("gguf_tools.tensors.sources.JOB_BYTES", 5000)  # so that jobs begin inside words and blocks
    expected = install(folder, sample)
    assert np.allclose(true_values(folder, out), expected, rtol=1e-6, atol=1e-8)

    tensor = next(tensor for tensor in convert(folder, out).tensors if tensor.name == NAME)
    assert (tensor.type, tensor.prec_a4) == EXPECTED[sample]
    assert tensor.reason.startswith("decoded: " if tensor.type == "BF16" else "exact")
    found = ggufs.values(out, NAME)
    if tensor.type.startswith(("Q", "MX")):
        found = gguf.dequantize(ggufs.blocks(out, NAME), gguf.GGMLQuantizationType(BY_NAME[tensor.type].id))
    rounding = {"BF16": 2**-8, "Q4_0": 2**-11, "Q8_0": 2**-11, "Q4_1": 2**-10}.get(tensor.type, 1e-6)
    assert (abs(found[::9] - expected) <= rounding * abs(expected).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("sample", EXPECTED)
def test_a_missing_or_cut_part_is_refused(clean, folder, out, sample):
    optional = ("values", "g_idx", "weight_shape", "weight_format", "v_scale", "input_scale", "input_global_scale")
    for part, tensor in load_file(SAMPLES / f"{sample}.safetensors").items():
        changes = [] if part in optional else [lambda parts, part=part: parts.pop(part)]
        if tensor.numel() > 2 and part != "values":
            changes.append(lambda parts, part=part: parts.update({part: parts[part][: len(parts[part]) // 2]}))
        for change in changes:
            (folder / "model.safetensors").write_bytes((clean / "model.safetensors").read_bytes())
            install(folder, sample, change)
            with pytest.raises(Error, match=r"layers\.0\.self_attn\.v_proj"):
                convert(folder, out)


@pytest.mark.parametrize(
    ("sample", "algorithm", "a4"),
    [
        ("modelopt-mxfp4", "W4A8_MXFP4_FP8", False),
        ("modelopt-fp8-block", "fp8_pb", None),
        ("modelopt-fp8-block", "FP8_BLOCK_SCALES", None),
        ("modelopt-w8a16", "W8A8_SQ_PER_CHANNEL", None),
        ("modelopt-w4a16-awq", "W4A8_AWQ", None),
    ],
)
def test_modelopt_algorithms_that_share_a_layout(folder, out, sample, algorithm, a4):
    expected = install(folder, sample, quant_algo=algorithm)
    assert np.allclose(true_values(folder, out), expected, rtol=1e-6)
    assert next(tensor.prec_a4 for tensor in convert(folder, out).tensors if tensor.name == NAME) == a4


def test_svdquant_adds_its_correction_before_smoothing(folder, out):
    down, up, smooth = ggufs.random(3, 256), ggufs.random(128, 3), 2 + ggufs.random(256)
    extra = {"svdquant_lora_a": down, "svdquant_lora_b": up, "pre_quant_scale": smooth}
    tensors = {part: torch.from_numpy(it) for part, it in extra.items()}
    plain = install(folder, "modelopt-nvfp4", lambda parts: parts.update(tensors), quant_algo="NVFP4_SVD")
    assert metrics.distance(true_values(folder, out), (plain + (up @ down)[::9]) * smooth) < 1e-6


@pytest.mark.parametrize(
    "override",
    [
        {"dynamic": {r"-:.*mlp": {}, r"+:.*\.0\..*v_proj": {"bits": 8, "group_size": 128}}},
        {"extra_config": {MODULE[:-1]: {"bits": 8, "group_size": 128}}},
        {"extra_config": {".*v_proj.*": {"bits": 8, "group_size": 128}}},
    ],
)
def test_per_layer_overrides(folder, out, override):
    expected = install(folder, "gptq-8bit", lambda parts: parts.pop("g_idx"), bits=4, group_size=32, **override)
    assert np.allclose(true_values(folder, out), expected)


@pytest.mark.parametrize(
    ("sample", "settings", "a4"),
    [
        ("autoround-mxfp4", {"act_bits": None}, False),
        ("autoround-nvfp4", {"extra_config": {".*v_proj.*": {"act_bits": 16}}}, False),
        (
            "autoround-mxfp4",
            {"bits": 8, "act_bits": 8, "extra_config": {MODULE[:-1]: {"bits": 4, "act_bits": 4}}},
            True,
        ),
        ("autoround-mxfp4", {"extra_config": {".*self_attn.v.*": {"bits": 16, "data_type": "float"}}}, True),
    ],
)
def test_auto_rounds_activation_bits_give_the_tag(folder, out, sample, settings, a4):
    install(folder, sample, **settings)
    assert next(tensor.prec_a4 for tensor in convert(folder, out).tensors if tensor.name == NAME) is a4


def test_activation_order_in_compressed_tensors(folder, out):
    groups = torch.arange(256, dtype=torch.int32) % 2
    plain = install(folder, "ct-w4a16", lambda parts: parts.update(weight_g_idx=groups))
    scales = load_file(SAMPLES / "ct-w4a16.safetensors")["weight_scale"].float().numpy()[::9]
    assert np.allclose(true_values(folder, out), plain / scales.repeat(128, 1) * scales[:, groups])
    assert "g_idx is shuffled" in convert(folder, out).warnings[0]


def test_block_fp8_follows_fp8_as_q8(folder, out):
    install(folder, "ct-fp8-block")
    convert(folder, out, fp8_as_q8=True)
    assert ggufs.types(out)[NAME] == "Q8_0"


@pytest.mark.parametrize(
    ("sample", "settings", "message"),
    [
        ("gptq-4bit", {"checkpoint_format": "gptq_v2"}, "zero points are 7, not 8"),
        ("gptq-4bit", {"checkpoint_format": "marlin"}, "'marlin'.* is not supported"),
        ("gptq-4bit", {"group_size": 64}, "v_proj.scales is F16"),
        ("autoround-4bit", {"desc_act": True}, "g_idx is missing"),
        ("autoround-mxfp4", {"data_type": "mx_int"}, "with mx_int weights is not supported"),
        ("autoround-mxfp4", {"extra_config": {".*v_proj": {"data_type": "mx_int"}}}, "4-bit mx_int weights"),
        ("ct-mxfp4", {"format": "mxfp6-pack-quantized"}, "'mxfp6-pack-quantized' is not supported"),
        ("awq-4bit", {"version": "gemv"}, "'gemv'.* is not supported"),
        ("ct-w4a16", {"ignore": [MODULE[:-1]]}, "leave it unquantized"),
        ("ct-w4a16", {"transform_config": {"config_groups": {"R": {"apply": [{"location": "input"}]}}}}, "rotates"),
        ("ct-w4a16", {"quant_method": "hqq"}, "'hqq' is not supported; the nearest is"),
    ],
)
def test_contradictions_are_refused(folder, out, sample, settings, message):
    install(folder, sample, **settings)
    with pytest.raises(Error, match=message):
        convert(folder, out)


def test_experts_of_differing_formats_are_decoded(tmp_path, out):
    settings = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
    folder = tiny.build(tmp_path / "moe", "qwen3_moe", **settings)
    twin = packers.quantize(folder, packers.PACKERS["nvfp4"], lambda name, _: "experts.1." in name)
    assert "experts differ in format" in convert(folder, out, outtype="f32").warnings[0]
    assert metrics.distance(libllama.logits(out, tiny.TOKENS), tiny.logits(twin)) < 1e-3


def test_a_quant_method_cannot_be_registered_twice():
    with pytest.raises(ValueError, match="Rival registers the quant_method 'awq', which Gptq has"):

        class Rival(Format):
            methods = ("rival", "awq")

    assert FORMATS["awq"] is Gptq and "rival" not in FORMATS


def test_the_format_and_the_weight_files_are_logged(folder, out, caplog):
    install(folder, "gptq-4bit")
    with caplog.at_level("INFO", "hf2gguf"):
        convert(folder, out)
    assert f"Source format of {folder}: gptq" in caplog.messages
    assert f"Weight files of {folder}: model.safetensors" in caplog.messages
