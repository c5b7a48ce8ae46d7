"""Calibrated FP4 files: their input scales, and which of their weights may use 4-bit activations."""

import numpy as np
import pytest
import torch

from gguf_tools import Error, check, requantize
from hf2gguf import convert, verify
from hf2gguf.quantizing.activation_precision import within_divergence
from tests.support import families, ggufs, libllama, metrics, tiny
from tests.support.commands import ROOT, run

TEXT = ROOT / "convert/text/sample.txt"
SHORT = {"chunks": 2, "context": 64}
CALIBRATED = {"outtype": "nvfp4", "calibrate": TEXT, **SHORT}
HARMED = "blk.1.ffn_down.weight"


@pytest.fixture(scope="module")
def harmed(tmp_path_factory):
    """Every 16th input of one ffn_down is massive, and has no weight. 4 bits lose the others beside it."""
    folder = tiny.build(tmp_path_factory.mktemp("harmed") / "model", hidden_size=64, intermediate_size=128)

    def plant(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][::16] *= 100
        tensors["model.layers.1.mlp.down_proj.weight"][:, ::16] = 0
        tensors["model.layers.1.post_attention_layernorm.weight"][3] *= 32  # for channel scaling to undo
        for part in "gate", "up":
            tensors[f"model.layers.1.mlp.{part}_proj.weight"][:, 3] /= 32

    tiny.edit_tensors(folder, plant)
    return folder


def w4a4_of(report):
    return {it.name for it in report.tensors if it.prec_a4}


def share_of(report):
    sizes = {it.name: np.prod(it.shape) for it in report.tensors if it.name.startswith("blk") and len(it.shape) > 1}
    return sum(sizes[name] for name in w4a4_of(report)) / sum(sizes.values())


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4"])
def test_calibration_gives_4_bits_to_most_of_the_work_and_spares_the_harmed_weight(kind, harmed, out):
    report = convert(harmed, out, **CALIBRATED | {"outtype": kind})
    assert 0.7 < share_of(report) <= 0.8 and {HARMED, "output.weight"} <= set(ggufs.w4a8(out))
    assert any(name.endswith(".input_scale") for name in ggufs.types(out)) == (kind == "nvfp4")
    assert verify(harmed, out, chunks=1, context=32).passed


@pytest.mark.parametrize("transform", ["none", "scale"])
def test_an_input_scale_is_modelopts_of_the_inputs_that_the_file_has(transform, harmed, tmp_path, out, monkeypatch):
    monkeypatch.setattr("hf2gguf.measuring.prepared.read_chunks", lambda *_: [tiny.TOKENS])
    convert(harmed, out, **CALIBRATED | {"chunks": 1, "transform": transform})
    model, seen = tiny.load(harmed), []
    layer = model.model.layers[1]
    layer.mlp.up_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].detach().numpy()))
    model(torch.tensor([tiny.TOKENS]))
    gains = ggufs.values(out, "blk.1.ffn_norm.weight") / layer.post_attention_layernorm.weight.detach().numpy()
    assert (gains == 1).all() == (transform == "none")
    expected = np.abs(seen[0] * gains).max() / (6 * 448)
    assert ggufs.values(out, "blk.1.ffn_up.input_scale") == pytest.approx([expected], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "options"), [("qwen3_moe", {"fuse_qkv": True}), ("qwen3_next", {"fuse_gate_up_exps": True})]
)
def test_llama_cpp_loads_the_input_scales_of_experts(name, options, tmp_path, out):
    folder = families.build(name, tmp_path)
    report = convert(folder, out, **CALIBRATED, **options)
    scales = ggufs.values(out, "blk.1.ffn_down_exps.input_scale")
    assert len(set(scales)) == ggufs.shapes(out)["blk.1.ffn_down_exps.weight"][0] and w4a4_of(report)
    assert {"blk.1.attn_qkv.input_scale", "blk.1.ffn_gate_up_exps.scale"} & set(ggufs.types(out))
    assert check(out).passed
    requantize(out, decoded := tmp_path / "decoded.gguf", type="f32", include=["token_embd"])
    assert metrics.distance(libllama.logits(out, tiny.TOKENS), libllama.logits(decoded, tiny.TOKENS)) < 0.05


def test_an_existing_file_is_only_tagged(harmed, tmp_path, out):
    plain = tmp_path / "plain.gguf"
    assert not w4a4_of(convert(harmed, plain, outtype="nvfp4"))
    for share in 0, 0.5, 1:
        report = requantize(plain, out, a4_share=share, **SHORT)
        assert share - 0.1 < share_of(report) <= share and (HARMED in w4a4_of(report)) == (share == 1)
        assert ggufs.types(out) == ggufs.types(plain) and not report.quantized
    run("gguf-requant", plain, out, "--a4-share", 1, "--prec-a4", "attn=false")
    assert {name for name in ggufs.w4a8(out) if "attn" not in name} <= {"output.weight", "token_embd.weight"}
    assert "blk.0.attn_q.weight" in ggufs.w4a8(out)


def test_a_bound_on_the_divergence_holds_in_gguf_verifys_simulation(harmed, out):
    def added(**options):
        report = convert(harmed, out, outtype="nvfp4", chunks=8, context=64, **options)
        study = verify(harmed, out, activations=True, chunks=8, context=64).files[0].activations
        return study.tagged_kld - study.w4a8_kld, share_of(report)

    whole, _ = added(a4_share=1)
    some, share = added(a4_max_kld=whole / 2)
    assert 0 < some <= whole / 2 * 1.2 and 0.2 < share < 1  # it is bounded on other text


@pytest.mark.parametrize("factor", [0.2, 1, 30])
def test_the_bound_is_measured_however_wrong_the_estimates_are(factor):
    harms = {str(number): float(number) for number in range(1, 41)}

    def measured(names):
        return factor * sum(harms[name] for name in names) * (1 + len(names) / 40)

    chosen = within_divergence(harms, dict.fromkeys(harms, 1), 200, measured)
    assert 0.4 * 200 < measured(chosen) <= 200
    assert not within_divergence(harms, dict.fromkeys(harms, 1), 0.1, measured)


def test_a_dry_run_ranks_the_weights_only_when_asked(harmed, out):
    report = convert(harmed, out, dry_run=True, **CALIBRATED)
    assert "a4-not-picked" in [it.code for it in report.diagnostics]
    planned = convert(harmed, out, dry_run=True, a4_share=0.6, **CALIBRATED)
    written = convert(harmed, out, a4_share=0.6, **CALIBRATED)
    assert w4a4_of(planned) == w4a4_of(written) and planned.size_bytes == written.size_bytes


def test_the_options_need_fp4_in_one_of_the_files_and_a_model_that_can_be_ranked(harmed, tmp_path, out):
    with pytest.raises(Error, match="are for FP4 weights"):
        convert(harmed, out, outtype="q4_0", a4_share=0.5)
    _, fp4 = convert(harmed, tmp_path / "{ftype}.gguf", outtype=["q8_0", "mxfp4"], a4_share=1, **SHORT)
    assert share_of(fp4) == 1
    encoder = families.build("bert", tmp_path)
    with pytest.raises(Error, match="--a4-share 0 or 1"):
        convert(encoder, out, outtype="mxfp4", a4_share=0.5, **SHORT)
    assert not out.exists() and not w4a4_of(convert(encoder, out, **CALIBRATED))


@pytest.mark.parametrize("name", families.sample("gemma4_text moe"))
def test_every_family_computes_the_same_with_its_input_scales_and_tags(name, tmp_path, out):
    report = convert(families.build(name, tmp_path), out, **CALIBRATED | {"chunks": 1, "context": 32, "threads": 1})
    input_scales = [it.name for it in report.tensors if it.name.endswith(".input_scale")]
    ggufs.without(out, bare := tmp_path / "bare.gguf", *input_scales)
    assert check(out).passed and np.array_equal(families.found(name, out), families.found(name, bare))
    assert not [it for it in w4a4_of(report) if ".indexer" in it or not it.startswith("blk.")]


def test_gguf_check_fails_the_input_scale_that_llama_cpp_refuses(tmp_path):
    tensors = {"weight": ggufs.random(2, 4, 32), "input_scale": np.ones(2, np.float32)}
    path = ggufs.write(tmp_path / "a.gguf", {f"blk.0.ffn_gate_up_exps.{part}": it for part, it in tensors.items()})
    assert any("does not load a file with blk.0.ffn_gate_up_exps.input_scale" in it for it in check(path).problems)
