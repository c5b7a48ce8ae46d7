"""Budgets that are held to some types, and ModelOpt's `quantized_layers` maps."""

import json
from pathlib import Path

import pytest
import torch

from gguf_tools import Error, requantize
from hf2gguf import convert
from tests.support import families, ggufs, libllama, metrics, tiny
from tests.support.commands import ROOT, run

TEXT = ROOT / "convert/text/sample.txt"
EXPORTS = ROOT / "tests/data/checkpoints"
HELD = {"budget_types": "nvfp4,f8_e4m3,q8_0", "chunks": 1, "context": 32}


def choices_of(report):
    """The type and the tag of each matrix."""
    return {it.name: (it.type, it.prec_a4) for it in report.tensors if len(it.shape) > 1}


def kinds_of(report):
    return {kind for kind, _ in choices_of(report).values()}


def written(path, content):
    path.write_text(json.dumps(content))
    return path


def test_a_held_budget_and_its_map_give_the_same_file(clean, clean_gguf, tmp_path, out):
    report = convert(clean, out, target_bpw=6.5, prec_a4={"ffn": True}, **HELD)
    assert {"NVFP4", "F8_E4M3"} <= kinds_of(report) <= {"NVFP4", "F8_E4M3", "Q8_0"}
    assert 6.3 < report.bits_per_weight <= 6.5 and ggufs.types(out)["token_embd.weight"] == "Q8_0"
    requantize(out, decoded := tmp_path / "decoded.gguf", type="f32", include=["token_embd"])
    assert metrics.distance(libllama.logits(out, tiny.TOKENS), libllama.logits(decoded, tiny.TOKENS)) < 0.04

    layers = json.loads(Path(report.quantized_layers_file).read_text())["quantization"]["quantized_layers"]
    assert {"model.layers.1.mlp.up_proj", "model.embed_tokens", "lm_head"} <= layers.keys()
    assert {"quant_algo": "NVFP4", "group_size": 16} in layers.values()
    run("hf2gguf", clean, again := tmp_path / "again.gguf", "--quantized-layers", report.quantized_layers_file)
    assert again.read_bytes() == out.read_bytes()
    requantize(clean_gguf, again, quantized_layers=report.quantized_layers_file)
    assert again.read_bytes() == out.read_bytes()


@pytest.mark.parametrize("options", [{}, {"calibrate": TEXT, "split_max_tensors": 3}], ids=["plain", "calibrated"])
def test_the_smallest_budget_that_is_taken_holds_every_scale_and_tag(options, tmp_path, out):
    folder = tiny.build(tmp_path / "tied", dtype=torch.bfloat16, hidden_size=64, tie_word_embeddings=True)
    with pytest.raises(Error, match="add a smaller type") as refusal:
        convert(folder, out, target_size=1000, **HELD, **options)
    least = int(str(refusal.value).partition("takes ")[2].split()[0])
    report = convert(folder, out, target_size=least, **HELD, **options)
    assert least - 2500 < sum(Path(file).stat().st_size for file in report.files) <= least
    assert kinds_of(report) == {"NVFP4", "Q8_0"} and choices_of(report)["token_embd.weight"][0] == "Q8_0"
    assert any(it.name.endswith(".input_scale") for it in report.tensors) == bool(options)


def test_the_map_of_a_gguf_file_fits_its_checkpoint_and_is_not_replaced_once_edited(tmp_path, out):
    folder = families.build("qwen3_moe", tmp_path)
    convert(folder, source := tmp_path / "source.gguf")
    report = requantize(source, out, target_bpw=7, **HELD)
    path = Path(report.quantized_layers_file)
    assert "NVFP4" in kinds_of(report)
    assert choices_of(convert(folder, tmp_path / "again.gguf", quantized_layers=path)) == choices_of(report)
    convert(folder, out, target_bpw=7, dry_run=True, **HELD)
    path.write_text(path.read_text().replace("W4A16_NVFP4", "NVFP4"))
    with pytest.raises(Error, match=r"quantized_layers\.json was not named"):
        convert(folder, out, target_bpw=7, **HELD)


@pytest.mark.parametrize("name", ["modelopt-llama-mixed", "modelopt-qwen3moe-mixed", "modelopt-qwen3-nvfp4-kv"])
@pytest.mark.parametrize("file", ["hf_quant_config.json", "config.json"])
def test_modelopts_own_config_gives_the_types_of_its_export(name, file, out):
    expected = choices_of(convert(EXPORTS / name, out, dry_run=True))
    floats = {"requantize": True, "outtype": "bf16", "dry_run": True}
    assert choices_of(convert(EXPORTS / name, out, quantized_layers=EXPORTS / name / file, **floats)) == expected


def test_other_options_win_over_a_map(clean, tmp_path, out):
    layers = {"model.layers.0": {"quant_algo": "NVFP4"}, "model.embed_tokens": {"quant_algo": "NVFP4"}}
    options = {"tensor_types": {"attn_v": "q4_0"}, "prec_a4": {"attn_q": False}, "outtype": "q5_0"}
    found = choices_of(convert(clean, out, quantized_layers=written(tmp_path / "m", layers), dry_run=True, **options))
    expected = {"blk.0.attn_k": ("NVFP4", True), "blk.0.attn_q": ("NVFP4", False), "blk.0.attn_v": ("Q4_0", None)}
    expected |= {"blk.1.attn_k": ("Q5_0", None), "token_embd": ("Q8_0", None)}
    assert {name: found[f"{name}.weight"] for name in expected} == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"model.layers.7.mlp": {"quant_algo": "FP8"}}, {}, r"names model\.layers\.7\.mlp, which this model lacks"),
        ({"lm_head": {"quant_algo": "FP6"}}, {}, "no GGUF type stands for"),
        ({"hidden_size": 256}, {}, "has no quantized_layers"),
        ({"model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"}}, {"fuse_qkv": True}, "is one tensor"),
        ({"lm_head": {"quant_algo": "FP8"}}, {"target_bpw": 5}, "Give one"),
    ],
)
def test_a_map_that_does_not_fit_is_refused(content, options, message, clean, tmp_path, out):
    with pytest.raises(Error, match=message):
        convert(clean, out, quantized_layers=written(tmp_path / "map.json", content), **options)


def test_budget_types_need_a_budget_and_a_weight_that_can_take_one(clean, out):
    with pytest.raises(Error, match="is for --target-size"):
        convert(clean, out, budget_types=["nvfp4"])
    with pytest.raises(Error, match="No weight of this model can take IQ2_XS"):
        convert(clean, out, target_bpw=3, **HELD | {"budget_types": "iq2_xs"})
