import re
import shutil

import gguf
import numpy as np
import pytest
import torch

from gguf_tools import check, requantize
from hf2gguf import Error, calibrate, convert, verify
from hf2gguf.text.chunks import BUILT_IN_TEXT as TEXT
from tests.support import families, ggufs, libllama, metrics, tiny
from tests.support.commands import run, run_json, tool


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "qwen3_5_text", "gpt_oss", "gpt2", "nemotron_h moe"])
def test_the_matrix_is_llama_imatrixs(name, tmp_path):
    folder, model, ours, theirs = families.build(name, tmp_path), *(tmp_path / f"{it}.gguf" for it in "abc")
    if name == "qwen3_5_text":  # this build of llama-imatrix goes by the interval
        assert "its interval" in convert(folder, model, dry_run=True).runtime_requirements[0]
        tiny.edit_json(folder / "config.json", full_attention_interval=2)
    assert not convert(folder, model, outtype="f32").runtime_requirements
    calibrate(folder, ours, text=TEXT, context=256, chunks=3)
    tool(
        "llama-imatrix",
        "-m",
        model,
        "-f",
        TEXT,
        "-c",
        256,
        "-b",
        256,
        "--chunks",
        3,
        "-o",
        theirs,
        "-t",
        1,
        "-fa",
        "off",
    )
    assert set(ggufs.types(ours)) == {it for it in ggufs.types(theirs) if "gate_inp" not in it}
    errors = {it.name: it.relative_error for it in check(ours, diff=theirs).diff.tensors}
    for tensor in ggufs.types(ours):
        assert errors[tensor] is not None and errors[tensor] < 0.03, tensor
    assert (
        ggufs.shapes(ours).items()
        <= {it: shape if len(shape) == 2 else (1, *shape) for it, shape in ggufs.shapes(theirs).items()}.items()
    )
    assert "did not find weights for blk" not in tool(
        "llama-quantize", "--imatrix", ours, model, tmp_path / "q.gguf", "q4_0"
    )
    assert not requantize(model, tmp_path / "q.gguf", type="q4_0", imatrix=theirs).warnings


def test_unrouted_experts_are_reported(tmp_path, out):
    folder = families.build("minimax_m2", tmp_path)
    tiny.edit_tensors(folder, lambda it: it["model.layers.1.block_sparse_moe.e_score_correction_bias"][2].fill_(-9))
    report = run_json("gguf-calibrate", folder, "--text", TEXT, "-o", out, "--chunks", 2, schema="calibration")
    assert report["unrouted_experts"]["blk.1.ffn_up_exps.weight"] == [2] and report["tokens"] == 512
    convert(folder, out, outtype="q4_0", calibrate=TEXT, chunks=2)
    assert check(out).passed


@pytest.fixture(scope="module")
def correlated(tmp_path_factory):
    """GPTQ lives on inputs that are correlated, as those of trained models are."""
    folder = tiny.build(tmp_path_factory.mktemp("correlated") / "model", hidden_size=256, intermediate_size=256)
    mixing = torch.from_numpy(ggufs.random(256, 24) @ ggufs.random(24, 256, seed=1)) / 80
    tiny.edit_tensors(
        folder, lambda it: it.update({"model.embed_tokens.weight": it["model.embed_tokens.weight"] @ mixing})
    )
    return folder


def sizes_of(report):
    return {it.name: it.size_bytes for it in report.tensors if not it.name.endswith(".input_scale")}


def test_gptq_beats_an_importance_matrix_in_llama_cpp(correlated, tmp_path):
    kinds = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q4_0", "q4_1", "q5_0", "q5_1", "mxfp4", "nvfp4"]
    kinds += ["iq4_nl", "iq4_xs", "iq2_xs"]
    calibrate(correlated, matrix := tmp_path / "imatrix.gguf", text=TEXT, process_output=True)
    options = {"outtype": kinds, "token_embedding_type": "f32"}
    plain = convert(correlated, tmp_path / "plain-{ftype}.gguf", imatrix=matrix, **options)
    tuned = convert(correlated, tmp_path / "tuned-{ftype}.gguf", calibrate=TEXT, chunks=16, **options)
    expected, ratios = tiny.logits(correlated), {}
    for kind, before, after in zip(kinds, plain, tuned, strict=True):
        errors = [metrics.distance(libllama.logits(it.output, tiny.TOKENS), expected) for it in (after, before)]
        ratios[kind] = errors[0] / errors[1]
        assert sizes_of(after) == sizes_of(before)
    assert max(ratios.values()) < 0.9, ratios


def output_error(name, floats, exact, quantized, weights):
    """How far the rounding errors of some `weights` in `quantized` move llama.cpp's output, for the median token.

    They are added to the file of `floats`, since llama.cpp would round a quantized weight's inputs too. A token that
    changes its experts on a near-tie disturbs all later ones, so a quarter of the errors is tried with either sign.
    """
    encoded = [it for it in gguf.GGUFReader(quantized).tensors if it.name in weights]
    rounded = {it.name: gguf.dequantize(it.data, it.tensor_type) for it in encoded}
    moved = shutil.copy(floats, floats.with_stem("moved"))
    tensors = [(it.data, it.data.copy(), it.name) for it in gguf.GGUFReader(moved, "r+").tensors if it.name in weights]
    distances = []
    for fraction in 0.25, -0.25:
        for stored, source, weight in tensors:
            stored[:] = source + fraction * (rounded[weight] - source)
        distances.append(np.linalg.norm(families.found(name, moved) - exact, axis=1))
    return np.median(np.min(distances, axis=0))


@pytest.mark.parametrize("name", families.sample("llama", "qwen3_moe", "gemma4_text moe", "deepseek_v32", "bert"))
def test_every_family_calibrates(name, tmp_path, out, monkeypatch):
    """GPTQ must lower the error on the tokens that it calibrated on. Random weights leave nothing to gain on others.

    Its errors have about the covariance det(H)^(1/n) H⁻¹, for the damped H. With 48 tokens that leaves 0.71 to 0.85
    of plain rounding's error, for 192 to 64 inputs. No GPTQ leaves 1, and a wrong Hessian more. The limit is halfway.
    """
    monkeypatch.setattr("hf2gguf.measuring.prepared.read_chunks", lambda *_: [tiny.TOKENS])
    folder, floats, plain = families.build(name, tmp_path), *(tmp_path / f"{it}.gguf" for it in "ab")
    budget = {"outtype": "q8_0"} if families.is_encoder(name) else {"target_bpw": 11}
    report = convert(folder, out, calibrate=TEXT, chunks=1, threads=1, **budget)
    same_types = {f"^{re.escape(it.name)}$": it.type for it in report.tensors if it.action != "kept"}
    convert(folder, plain, tensor_types=same_types)
    convert(folder, floats, outtype="f32")
    assert ggufs.types(plain) == ggufs.types(out)
    uncalibrated = re.compile(r"embd|attn_output_a\.")
    weights = {it.name for it in report.tensors if "Q" in it.type and not uncalibrated.search(it.name)}
    assert weights and not weights - {it.name for it in report.tensors if "calibrated" in it.reason}

    exact = families.found(name, floats)
    rounded, calibrated = (output_error(name, floats, exact, path, weights) for path in (plain, out))
    assert calibrated < 0.92 * rounded


def test_a_budget_is_kept_and_spent_better_than_by_one_type(tmp_path, out):
    folder = tiny.build(tmp_path / "model", hidden_size=256, intermediate_size=256)
    # The second layer hardly matters, so its bits are better spent on the first.
    tiny.edit_tensors(
        folder,
        lambda it: [it[name].mul_(0.05) for name in it if ".1." in name and ("o_proj" in name or "down" in name)],
    )
    plain = convert(folder, tmp_path / "plain.gguf", outtype="q4_k")
    report = run_json("hf2gguf", folder, out, "--target-size", plain.size_bytes, "--chunks", 4)
    assert 0.97 * plain.size_bytes < out.stat().st_size <= plain.size_bytes
    errors = [metrics.distance(libllama.logits(path, tiny.TOKENS), tiny.logits(folder)) for path in (out, plain.output)]
    assert errors[0] < 0.75 * errors[1]

    run("hf2gguf", folder, again := tmp_path / "again.gguf", "--tensor-type-file", report["tensor_type_file"])
    assert again.read_bytes() == out.read_bytes()
    assert 4.8 < convert(folder, out, target_bpw=5).bits_per_weight <= 5
    with pytest.raises(Error, match="smallest file of this model takes"):
        convert(folder, out, target_size="100K")


def test_gptq_beats_an_importance_matrix_after_each_transform(correlated, tmp_path):
    """With a Hessian in the wrong basis it would lose."""
    calibrate(correlated, matrix := tmp_path / "imatrix.gguf", text="builtin", chunks=8)
    expected, options = tiny.logits(correlated), {"outtype": "q3_k", "token_embedding_type": "f32"}
    plain = convert(correlated, tmp_path / "plain.gguf", imatrix=matrix, **options)
    limit = 0.9 * metrics.distance(libllama.logits(plain.output, tiny.TOKENS), expected)
    for transform in "hadamard", "auto":
        path = tmp_path / f"{transform}.gguf"
        convert(correlated, path, calibrate="builtin", chunks=8, transform=transform, **options)
        assert metrics.distance(libllama.logits(path, tiny.TOKENS), expected) < limit
        assert verify(correlated, path, exact_only=True).files[0].problems == []


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """As in SmolLM2-1.7B's first layer, a few columns of Q have nearly all of the input, and large weights."""

    def skew(tensors):
        tensors["model.layers.0.input_layernorm.weight"][::32] *= 100
        tensors["model.layers.0.self_attn.q_proj.weight"][:, ::32] *= 3

    folder = tiny.build(tmp_path_factory.mktemp("skewed") / "model", hidden_size=256, intermediate_size=256)
    tiny.edit_tensors(folder, skew)
    return folder


@pytest.mark.parametrize("method", ["imatrix", "calibrate"])
def test_one_bit_stays_within_the_limits_of_gguf_verify(method, skewed, tmp_path, out):
    calibrate(skewed, matrix := tmp_path / "imatrix.gguf", text="builtin", chunks=2)
    options = {"imatrix": matrix} if method == "imatrix" else {"calibrate": "builtin", "chunks": 2}
    convert(skewed, out, outtype="f32", tensor_types={"attn_q": "q1_0"}, **options)
    assert ggufs.types(out)["blk.0.attn_q.weight"] == "Q1_0"
    assert verify(skewed, out, exact_only=True).files[0].problems == []
