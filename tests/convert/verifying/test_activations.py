"""gguf-verify --activations, and what gguf-verify makes of tags and input scales."""

import pytest
import torch

from gguf_tools import edit
from gguf_tools.container.parts import read_model
from gguf_tools.runtimes.precision import NAMES_KEY, PREC_A4_KEY
from gguf_tools.tensors.from_gguf import true_sources
from gguf_tools.tensors.sources import constant
from hf2gguf import Error, convert, verify
from hf2gguf.measuring.prepared import prepare
from hf2gguf.opening.mapped import open_model
from hf2gguf.reports import VerifyReport
from hf2gguf.verifying import activations
from hf2gguf.verifying.file_run import file_run
from hf2gguf.verifying.plot import estimated_curve
from tests.convert.verifying.test_verify_transformed import uneven_importance
from tests.support import families, ggufs, libllama, tiny
from tests.support.commands import invoke
from tests.support.headers import with_keys
from tests.support.metrics import distance

QUICK = {"chunks": 1, "context": 128, "threads": 1}
SIMULATED = QUICK | {"activations": True, "suggest_tags": False}
DECODERS = [name for name in families.ROWS if not families.is_encoder(name) and not families.ROWS[name].found]


def run_of(folder, file):
    return file_run(read_model(file), prepare(open_model(folder), None, "cpu", 32, 1, 1))


def logits_of(run, hook=None):
    (pieces,) = map(list, run.runner.outputs_in_pieces([torch.tensor([tiny.TOKENS])], hook=hook))
    return torch.cat(pieces, 1)[0].numpy()


def transform_options(folder, transform, tmp_path):
    convert(folder, plain := tmp_path / "plain.gguf", outtype="f32", requantize=True)
    return {"transform": transform, "imatrix": uneven_importance(plain, tmp_path / "matrix.gguf")}


def assert_runs_as_in_llama_cpp(name, folder, file):
    """The file is decoded for llama.cpp, so that no activation is rounded on either side."""
    model = read_model(file)
    tensors = {
        key: constant(key, it.floats(0, it.rows).reshape(it.shape)) if it.is_quantized else it
        for key, it in true_sources(model).items()
    }
    expected = libllama.logits(ggufs.write_as_stored(file.with_stem("decoded"), model.metadata, tensors), tiny.TOKENS)
    run = run_of(folder, file)
    assert run.stand_ins == [] and run.fp4
    assert distance(logits_of(run), expected) < families.limit(name)


@pytest.mark.parametrize("name", families.sample("qwen3_moe", "phi3", among=DECODERS))
def test_a_files_own_weights_are_run(name, tmp_path, out):
    folder = families.build(name, tmp_path)
    convert(folder, out, outtype="nvfp4", requantize=True, **transform_options(folder, "auto", tmp_path))
    assert_runs_as_in_llama_cpp(name, folder, out)


@pytest.mark.parametrize("transform", ["scale", "hadamard"])
def test_a_transformed_file_with_a_tied_head_is_run(transform, tmp_path, out):
    folder = tiny.build(tmp_path / "model", tie_word_embeddings=True)
    convert(folder, out, outtype="nvfp4", **transform_options(folder, transform, tmp_path))
    assert_runs_as_in_llama_cpp("llama", folder, out)


@pytest.mark.parametrize(
    ("name", "options"), [("llama", {}), ("qwen3_moe", {"fuse_gate_up_exps": True, "fuse_qkv": True})]
)
def test_w4a8_is_what_llama_cpp_measures(name, options, tmp_path, out, monkeypatch):
    folder = families.build(name, tmp_path)
    convert(folder, out, outtype="nvfp4", **options)
    runs, simulate = [], activations.divergence_under
    monkeypatch.setattr(activations, "divergence_under", lambda *given: runs.append(given) or simulate(*given))
    (verdict,) = verify(folder, out, **SIMULATED).files
    study = verdict.activations
    assert study.w4a8_kld == pytest.approx(verdict.divergence.mean_kld, rel=0.05)
    assert study.w4a8_kld == study.tagged_kld < study.w4a4_kld / 1.2 and len(runs) == 2
    assert (study.a4_share, study.fp4_share) == (0, 1) and "simulated" not in str(verdict.warnings)
    assert study.tags_file is None and not list(tmp_path.glob("*.txt"))


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_rounding_reaches_the_head_the_experts_and_all_of_a_fused_weight(is_tied, tmp_path, out):
    folder = tiny.build(tmp_path / "model", "qwen3_moe", **families.FAMILIES["qwen3_moe"], tie_word_embeddings=is_tied)
    convert(folder, out, outtype="nvfp4", token_embedding_type="nvfp4", fuse_qkv=True)
    run = run_of(folder, out)
    head = "token_embd.weight" if is_tied else "output.weight"
    assert [name for name in run.fp4 if not name.startswith("blk.")] == [head]
    assert len(run.matmuls["blk.1.attn_qkv.weight"].site.parameters) == 3
    w4a8 = logits_of(run, run.rounding([]))
    for name in (head, "blk.1.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight", "blk.1.attn_qkv.weight"):
        assert distance(logits_of(run, run.rounding([name])), w4a8) > 0.01, name


def test_suggested_tags_spare_the_most_harmed_and_pass(tmp_path, out):
    folder = families.build("qwen2", tmp_path)

    # One large input ruins the 4-bit rounding of its whole group, and the weights ignore it.
    def add_outliers(tensors):
        tensors["model.layers.1.post_attention_layernorm.weight"][::16] *= 60
        for name in ("gate", "up"):
            tensors[f"model.layers.1.mlp.{name}_proj.weight"][:, ::16] = 0

    tiny.edit_tensors(folder, add_outliers)
    convert(folder, out, outtype="nvfp4")
    study = verify(folder, out, activations=True, **QUICK).files[0].activations
    assert {it.name for it in study.tensors[:2]} == {"blk.1.ffn_gate.weight", "blk.1.ffn_up.weight"}
    added = study.w4a4_kld - study.w4a8_kld
    assert 0 < study.suggested_kld - study.w4a8_kld < 0.7 * added and 0.6 < study.suggested_share <= 0.8
    assert 0.5 < sum(it.kld for it in study.tensors) / added < 2
    curve = list(zip(*estimated_curve(study), strict=True))
    assert all(any(it == pytest.approx((share, kld)) for it in curve) for _, share, kld in study.taggings())

    invoke("gguf-requant", out, tagged := tmp_path / "tagged.gguf", "--prec-a4", f"@{study.tags_file}")
    assert set(ggufs.w4a8(tagged)) == {it.name for it in study.tensors if not it.prec_a4} | {"token_embd.weight"}
    flags = ["--activations", "--chunks", 1, "--context", 128, "--threads", 1]
    report = invoke("gguf-verify", folder, tagged, *flags, "--no-suggest-tags", "--json").stdout
    (verdict,) = VerifyReport.model_validate_json(report).files
    assert (verdict.activations.tagged_kld, verdict.activations.a4_share) == (
        study.suggested_kld,
        study.suggested_share,
    )
    assert "allow 4-bit activations" in verdict.accepted[0]

    shown = invoke("gguf-verify", folder, tagged, *flags, "--plot", tmp_path / "plot.svg").stdout
    assert shown.count("*+") == sum(it.prec_a4 for it in study.tensors) and "The head, output.weight" in shown
    assert "work that is W4A4" in (tmp_path / "plot.svg").read_text()


def test_new_fp8_weights_pass(tmp_path, out):
    folder = tiny.build(tmp_path / "model", num_hidden_layers=1)
    convert(folder, out, outtype="f8_e4m3")
    assert "blk.0.ffn_up.scale" in ggufs.types(out) and verify(folder, out, exact_only=True).passed


def test_a_gguf_source_is_refused_before_any_work(clean_gguf):
    with pytest.raises(Error, match="SOURCE must be a checkpoint"):
        verify(clean_gguf, clean_gguf, activations=True)


def test_chosen_tags_pass_and_lost_ones_fail(mixed, tmp_path, out):
    convert(mixed, out)
    w4a8 = set(ggufs.w4a8(out))
    fp4 = [name for name, tensor in read_model(out).tensors.items() if tensor.type.is_fp4]
    chosen = edit(out, tmp_path / "chosen.gguf", prec_a4={name: name in w4a8 for name in fp4}).output
    with_keys(out, lost := tmp_path / "lost.gguf", {NAMES_KEY: None, PREC_A4_KEY: None})
    good, bad = verify(mixed, [chosen, lost], exact_only=True).files
    assert good.passed and "allow 4-bit" in good.accepted[0] and "to W4A8" in good.accepted[1]
    assert len(bad.problems) == len(w4a8) > 0 and bad.suspects == [PREC_A4_KEY]


def test_a_producers_file_is_simulated_and_passes_with_a_share(mixed, tmp_path, out):
    convert(mixed, out)
    invoke("gguf-requant", out, shared := tmp_path / "shared.gguf", "--a4-share", 1, "--chunks", 1, "--context", 64)
    as_made, widened = verify(mixed, [out, shared], **SIMULATED).files
    assert as_made.passed and widened.passed
    study = as_made.activations
    assert study.w4a8_kld < study.tagged_kld < study.w4a4_kld
    assert 0 < study.a4_share < widened.activations.a4_share == study.fp4_share < 1


def test_input_scales_that_the_source_lacks_pass_if_they_are_possible(tmp_path, out):
    folder = tiny.build(tmp_path / "model", num_hidden_layers=1)
    convert(folder, out, outtype="nvfp4", calibrate="builtin", **QUICK)
    scale = ggufs.values(out, "blk.0.ffn_down.input_scale")
    (wrong := tmp_path / "wrong.gguf").write_bytes(out.read_bytes().replace(scale.tobytes(), (-scale).tobytes()))
    good, bad = verify(folder, [out, wrong], **QUICK).files
    assert (good.problems, len(good.accepted)) == ([], 1) and "4-bit" not in str(good.warnings)
    assert "blk.0.ffn_down.input_scale is not finite and positive." in bad.problems
