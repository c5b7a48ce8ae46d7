"""Transforms on their way through the pipeline, and what later commands make of a transformed file."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from gguf_tools import Error, edit, requantize
from gguf_tools.container.parts import read_model
from gguf_tools.tensors.input_transform import hadamard
from gguf_tools.writing.jobs import Job
from hf2gguf import calibrate, convert
from tests.support import families, ggufs, libllama, metrics, tiny
from tests.support.matrices import SAMPLE, llama_imatrix
from tests.support.transforms import record_of, uneven_importance, with_outliers


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A checkpoint, its F32 file, and llama-imatrix's matrix of that."""
    home = tmp_path_factory.mktemp("transforms")
    convert(with_outliers(home / "model"), home / "plain.gguf", outtype="f32")
    llama_imatrix(home / "plain.gguf", home / "imatrix.gguf")
    return home


def error_of(path, home):
    return metrics.distance(libllama.logits(path, tiny.TOKENS), libllama.logits(home / "plain.gguf", tiny.TOKENS))


def made(home, path, transform, kind="q3_k", **options):
    convert(home / "model", path, outtype=kind, transform=transform, **{"imatrix": home / "imatrix.gguf"} | options)
    return path


def weighted_error(path, home, name="blk.1.attn_q.weight"):
    """A matmul's squared error in the source's basis, with each column weighted as llama-imatrix measured it."""
    found, record = ggufs.values(path, name), record_of(path)
    if record:
        transform = record.input_transform(name, 256)
        found = hadamard(found, transform.block_size) / transform.scales_of(0)
    errors = (found - ggufs.values(home / "plain.gguf", name)) ** 2
    return (errors * ggufs.values(home / "imatrix.gguf", f"{name}.in_sum2")).sum()


@pytest.mark.parametrize(("transform", "kind"), [("scale", "q8_0"), ("hadamard", "q3_k"), ("auto", "q3_k")])
def test_a_transform_beats_the_matrix_alone(transform, kind, home, out):
    """Scaling alone does not as Q3_K, whose small sub-blocks can already favour one important column."""
    assert weighted_error(made(home, out, transform, kind), home) < weighted_error(made(home, out, "none", kind), home)


def test_scaled_weights_are_encoded_with_the_importance_of_their_own_inputs(home, tmp_path, out):
    name = "blk.1.attn_q.weight"
    scales = np.exp2(record_of(made(home, out, "scale")).scalings[name].columns.astype(np.float32))
    by_hand = ggufs.write(tmp_path / "scaled.gguf", {name: ggufs.values(home / "plain.gguf", name) * scales}, "other")
    sums = {name: ggufs.values(home / "imatrix.gguf", f"{name}.in_sum2") / scales**2}
    imatrix = ggufs.write_importance(tmp_path / "imatrix.gguf", sums)
    requantize(by_hand, expected := tmp_path / "expected.gguf", type="q3_k", imatrix=imatrix)
    assert np.array_equal(ggufs.blocks(out, name), ggufs.blocks(expected, name))


def test_a_grid_type_uses_the_rotated_matrix_also_in_a_job_that_was_sent_away(home, tmp_path, out, monkeypatch):
    unweighted = made(home, tmp_path / "bare.gguf", "hadamard", "iq3_s", imatrix=None)
    assert weighted_error(made(home, out, "hadamard", "iq3_s"), home) < 0.8 * weighted_error(unweighted, home)
    call = Job.__call__
    monkeypatch.setattr(Job, "__call__", lambda job: call(pickle.loads(pickle.dumps(job))))
    assert made(home, tmp_path / "sent.gguf", "hadamard", "iq3_s", threads=3).read_bytes() == out.read_bytes()


def test_auto_goes_by_the_type_and_outputs_get_what_they_would_alone(home, tmp_path, out):
    kinds, options = ["q4_k_m", "q8_0", "nvfp4", "f16"], {"transform": "auto", "imatrix": home / "imatrix.gguf"}
    planned = convert(home / "model", tmp_path / "{ftype}.gguf", outtype=kinds, dry_run=True, **options)
    reports = convert(home / "model", tmp_path / "{ftype}.gguf", outtype=kinds, **options)
    paths = [Path(report.output) for report in reports]
    assert [(it := record_of(path)) and it.steps for path in paths] == [["scale", "hadamard"]] * 2 + [["scale"], None]
    assert [report.size_bytes for report in planned] == [path.stat().st_size for path in paths]
    for kind, path in zip(kinds, paths, strict=True):
        assert made(home, out, "auto", kind).read_bytes() == path.read_bytes()


def test_auto_does_not_rotate_for_a_budget_of_fp4_and_leaves_fp8_alone(home, out):
    convert(home / "model", out, target_bpw=6, budget_types="nvfp4,q8_0", transform="auto", chunks=1, context=32)
    assert record_of(out).steps == ["scale"]
    assert not record_of(made(home, out, "auto", "f8_e4m3"))


def test_auto_scales_alone_where_llama_cpp_does_not_rotate(tmp_path, out):
    convert(folder := families.build("qwen2", tmp_path), plain := tmp_path / "plain.gguf")
    convert(folder, out, outtype="q4_0", transform="auto", imatrix=uneven_importance(plain, tmp_path / "imatrix.gguf"))
    assert record_of(out).steps == ["scale"]
    report = convert(folder, out, outtype="q4_0", transform="auto")
    assert record_of(out) is None and [it.code for it in report.diagnostics] == ["not-transformed"]


def test_a_budget_takes_its_importance_from_the_model_and_counts_the_record(home, tmp_path, out):
    options = {"target_size": 600_000, "calibrate": "builtin", **SAMPLE}
    convert(home / "model", out, transform="auto", **options)
    convert(home / "model", plain := tmp_path / "plain.gguf", **options)
    assert record_of(out).steps == ["scale", "hadamard"] and out.stat().st_size <= 600_000
    assert error_of(out, home) < 1.1 * error_of(plain, home)


@pytest.mark.parametrize("transform", ["scale", "hadamard"])
def test_requantizing_tells_the_sources_matrix_from_the_files_own(transform, home, tmp_path, out):
    floats, name = made(home, tmp_path / "floats.gguf", transform, "f32"), "blk.1.attn_q.weight"
    direct = made(home, tmp_path / "direct.gguf", transform)
    requantize(floats, out, type="q3_k", imatrix=home / "imatrix.gguf")
    assert np.array_equal(ggufs.blocks(out, name), ggufs.blocks(direct, name))
    assert record_of(out).keys() == record_of(floats).keys() and ggufs.types(out).keys() == ggufs.types(floats).keys()

    # With no record, a matrix is taken as it is.
    own = tmp_path / "own.gguf"
    llama_imatrix(floats, own) if transform == "scale" else calibrate(floats, own, text="builtin", **SAMPLE)
    bare = ggufs.without(floats, tmp_path / "bare.gguf", *(it for it in ggufs.keys(floats) if ".transform." in it))
    requantize(floats, out, type="q3_k", imatrix=own)
    requantize(bare, expected := tmp_path / "expected.gguf", type="q3_k", imatrix=own)
    assert np.array_equal(ggufs.blocks(out, name), ggufs.blocks(expected, name))

    between = {
        it: np.sqrt(ggufs.values(own, it) * ggufs.values(home / "imatrix.gguf", it))
        for it in ggufs.types(own)
        if it.endswith("sum2")
    }
    with pytest.raises(Error, match="before or after"):
        requantize(floats, out, type="q3_k", imatrix=ggufs.write(tmp_path / "between.gguf", between))
    with pytest.raises(Error, match="transformed already"):
        requantize(floats, out, type="q3_k", transform="scale", imatrix=own)


def test_a_rotation_made_with_no_matrix_goes_by_how_even_a_later_one_is(home, tmp_path, out):
    floats, name = made(home, tmp_path / "floats.gguf", "hadamard", "f32", imatrix=None), "blk.1.ffn_down.weight"
    uneven = uneven_importance(floats, tmp_path / "uneven.gguf")
    requantize(floats, out, type="q3_k", imatrix=uneven)
    direct = made(home, tmp_path / "direct.gguf", "hadamard", imatrix=uneven)
    assert np.array_equal(ggufs.blocks(out, name), ggufs.blocks(direct, name))
    middling = {f"{name}.in_sum2": np.exp2(np.resize(np.float32([-0.5, 0.5]), (1, 256)))}
    with pytest.raises(Error, match="before or after"):
        requantize(floats, out, type="q3_k", imatrix=ggufs.write(tmp_path / "middling.gguf", middling))


def test_a_split_output_is_resumed(home, tmp_path):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        made(home, tmp_path / "a/model.gguf", "auto", split_max_tensors=8, resume=True, progress=interrupt)
    made(home, tmp_path / "a/model.gguf", "auto", split_max_tensors=8, resume=True)
    made(home, tmp_path / "b/model.gguf", "auto", split_max_tensors=8)
    resumed, whole = (sorted((tmp_path / it).glob("*.gguf")) for it in "ab")
    assert len(whole) > 1 and [it.read_bytes() for it in resumed] == [it.read_bytes() for it in whole]


def test_a_transformed_file_is_calibrated_as_it_is(home, tmp_path, out):
    floats = made(home, tmp_path / "floats.gguf", "hadamard", "f32")
    requantize(floats, out, type="q3_k", calibrate="builtin", **SAMPLE)
    requantize(floats, rounded := tmp_path / "rounded.gguf", type="q3_k")
    assert error_of(out, home) < 0.8 * error_of(rounded, home) and record_of(out).steps == ["hadamard"]


def test_the_record_follows_pruning_and_no_edit_changes_it(home, tmp_path, out):
    floats = made(home, tmp_path / "floats.gguf", "scale", "f32")
    requantize(floats, out, prune_layers="0")
    before, after = record_of(floats).scalings, record_of(out).scalings
    assert np.array_equal(after["blk.0.attn_q.weight"].columns, before["blk.1.attn_q.weight"].columns)
    assert after.keys() <= read_model(out).tensors.keys()
    with pytest.raises(Error, match="records how the weights were transformed"):
        edit(floats, remove_metadata="hf2gguf.transform.table")
    with pytest.raises(Error, match="records how the weights were transformed"):
        requantize(home / "plain.gguf", out, override_kv={"hf2gguf.transform.version": 1})
