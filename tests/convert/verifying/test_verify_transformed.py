"""gguf-verify and gguf-check on files that --transform has changed."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gguf_tools import check, requantize
from gguf_tools.container.parts import read_model
from gguf_tools.container.reader import read_gguf
from gguf_tools.container.values import Kind, array
from gguf_tools.runtimes.transform_record import (
    KEY_PREFIX,
    Scaling,
    TransformRecord,
    replay,
    without_record,
)
from gguf_tools.tensors.sources import constant
from hf2gguf import Error, convert, verify
from hf2gguf.opening.mapped import open_model
from hf2gguf.verifying.contents import contents_of_file
from hf2gguf.verifying.reference import original_of
from hf2gguf.verifying.structure import ExpectedFile, compare_structure
from tests.support import families, ggufs, tiny
from tests.support.commands import invoke
from tests.support.headers import with_keys
from tests.support.transforms import record_of

QUICK = {"chunks": 1, "context": 64, "threads": 1}
NORM, KEYS, UP = "blk.1.attn_norm.weight", "blk.1.attn_k.weight", "blk.1.ffn_up.weight"


def uneven_importance(model, path):
    """A made-up matrix. As in a measured one, weights with one input have one entry: quantized files depend on that."""
    shapes = {name: it for name, it in ggufs.shapes(model).items() if len(it) in (2, 3) and name.endswith(".weight")}
    sums = {name: np.exp(4 * ggufs.random(*it[:-2] or (1,), it[-1])) for name, it in shapes.items()}
    return ggufs.write_importance(path, sums)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A checkpoint, and its F32 file with each transform."""
    root = tmp_path_factory.mktemp("llama")
    convert(tiny.build(root / "base", attention_bias=True), root / "none.gguf", outtype="f32")
    matrix = uneven_importance(root / "none.gguf", root / "matrix.gguf")
    for name in ("scale", "hadamard"):
        convert(root / "base", root / f"{name}.gguf", outtype="f32", transform=name, imatrix=matrix)
    return root


def findings(source, files):
    """The exact comparison of keys and tensors alone, which needs no child process."""
    if source.is_file():
        model = read_model(source)
        original = ExpectedFile(model.metadata, contents_of_file(model))
    else:
        original = original_of(open_model(source))
    return [compare_structure(read_model(Path(file)), original, 1) for file in files]


def faults(source, *files):
    return [" ".join(it.text for it in found.differences if it.is_fault) for found in findings(source, files)]


def forged(llama, path, record, done=None):
    """A file with this record, whose tensors are the source's under the record `done`, by default the same."""
    plain = read_gguf(llama / "none.gguf")
    sources = replay(done or record, ggufs.in_memory(plain))
    stored = {name: constant(name, it.floats(0, it.rows).reshape(it.shape)) for name, it in sources.items()}
    return ggufs.write_as_stored(path, without_record(plain.header.metadata) | record.keys(), stored)


def with_scaling(record, name, scaling):
    scalings = {**record.scalings, name: scaling}
    return TransformRecord({name: it for name, it in scalings.items() if it}, record.folding)


def one_higher(exponents):
    changed = exponents.copy()
    changed[0, 5] += 1
    return changed


def test_right_files_pass_against_the_checkpoint_and_against_a_file(llama, tmp_path):
    files = []
    for name in ("scale", "hadamard", "auto"):
        options = {"transform": name, "imatrix": llama / "matrix.gguf"}
        reports = convert(llama / "base", tmp_path / name / "{ftype}.gguf", outtype=["bf16", "q4_0"], **options)
        fused = convert(llama / "base", tmp_path / name / "fused.gguf", outtype="q8_0", fuse_qkv=True, **options)
        files += [it.output for it in (*reports, fused)]
    assert faults(llama / "base", *files) == faults(llama / "none.gguf", *files) == [""] * 9
    (verdict,) = verify(llama / "base", files[-2], **QUICK).files
    assert verdict.problems == [] and verdict.transform.steps == ["scale", "hadamard"]


def test_scales_that_cancel_but_ruin_the_rounding_earn_no_wider_limit(llama, tmp_path, out):
    exponents = np.zeros((1, 128), np.int8)
    exponents[0, ::32] = 12  # each block of Q4_0 keeps one value, so its relative error is tiny
    scalings = {f"blk.{layer}.attn_{it}.weight": Scaling(exponents) for layer in (0, 1) for it in "qkv"}
    scalings |= {f"blk.{layer}.attn_norm.weight": Scaling(-exponents) for layer in (0, 1)}
    requantize(forged(llama, tmp_path / "floats.gguf", TransformRecord(scalings)), out, type="q4_0")
    (problem,) = verify(llama / "base", out, **QUICK).files[0].problems
    assert "The mean KL divergence" in problem


def test_a_transformed_source(llama, tmp_path):
    for name, other in (("scale", "hadamard"), ("hadamard", "scale")):
        coarse = requantize(llama / f"{name}.gguf", tmp_path / f"{name}.gguf", type="q8_0").output
        right, wrong = faults(llama / f"{name}.gguf", coarse, llama / f"{other}.gguf")
        assert not right and "Give the untransformed model as the source" in wrong


def test_a_rotation_of_rounded_floats_passes_as_they_do(llama, tmp_path, out):
    rounded = requantize(llama / "none.gguf", tmp_path / "bf16.gguf", type="bf16").output
    requantize(rounded, out, type="bf16", transform="hadamard", imatrix=llama / "matrix.gguf")
    widened = requantize(out, tmp_path / "f16.gguf", type="f16").output  # which BF16's rounding is too coarse for
    assert list(map(bool, faults(llama / "base", rounded, out, widened))) == [False, False, True]


@pytest.mark.parametrize("source", ["base", "none.gguf"])
def test_wrong_records_fail_with_nothing_run(llama, tmp_path, source):
    record = record_of(llama / "scale.gguf")
    keys, up = record.scalings[KEYS], record.scalings[UP]
    without_norm = with_scaling(record, NORM, None)
    other_column = with_scaling(record, KEYS, replace(keys, columns=one_higher(keys.columns)))
    other_row = with_scaling(record, UP, replace(up, rows=one_higher(up.rows)))
    cases = [
        (record, without_norm, f"{NORM} is not the source's"),
        (other_column, record, f"{KEYS} is not the source's"),
        (TransformRecord(), record, "is not the source's"),
        # These are true of the tensors, and no equivalence.
        (without_norm, None, f"do not cancel in {NORM}."),
        (with_scaling(record, KEYS, None), None, f"do not cancel in {KEYS}."),
        (other_column, None, f"do not cancel in {KEYS}."),
        (other_row, None, f"do not cancel in {UP}."),
    ]
    files = [forged(llama, tmp_path / f"{at}.gguf", *case[:2]) for at, case in enumerate([(record, None), *cases])]
    right, *wrong = faults(llama / source, *files)
    assert not right
    for found, (*_, message) in zip(wrong, cases, strict=True):
        assert message in found


def test_a_scale_that_nothing_is_known_to_undo(llama, out):
    """A checkpoint's family says that none does. A GGUF file's names might only not tell."""
    forged(llama, out, TransformRecord({KEYS: Scaling(rows=one_higher(np.zeros((1, 64), np.int8)))}))
    assert f"do not cancel in {KEYS}." in faults(llama / "base", out)[0]
    (remark,) = findings(llama / "none.gguf", [out])[0].differences
    assert "only the divergence tests" in remark.text and not remark.is_fault


@pytest.mark.sweep
def test_the_reference_is_the_untransformed_source(llama, out):
    forged(llama, out, with_scaling(record_of(llama / "scale.gguf"), NORM, None))
    (verdict,) = verify(llama / "base", out, accept=KEY_PREFIX + "*", **QUICK).files
    (problem,) = verdict.problems
    assert "The mean KL divergence" in problem


@pytest.mark.parametrize("kind", ["f32", "q4_0"])
def test_changed_signs_fail(llama, tmp_path, out, kind):
    requantize(llama / "hadamard.gguf", file := tmp_path / "typed.gguf", type=kind)
    signs = ggufs.keys(file)["prism.hadamard.sign_values"]
    flipped = [-it if at < (1 if kind == "f32" else 8) else it for at, it in enumerate(signs)]
    with_keys(file, out, {"prism.hadamard.sign_values": array(Kind.INT32, flipped)})
    right, wrong = faults(llama / "base", file, out)
    assert not right and "is not the source's" in wrong


def test_gguf_check_shows_the_transform_and_fails_a_record_that_cannot_be_true(llama, tmp_path):
    scaled, record = llama / "scale.gguf", record_of(llama / "scale.gguf")
    assert f"Transform: scale; {len(record.scalings)} tensors" in invoke("gguf-check", scaled).stdout
    assert (
        "Transform: hadamard"
        in invoke("gguf-verify", llama / "none.gguf", llama / "hadamard.gguf", "--exact-only").stdout
    )
    assert check(llama / "none.gguf").transform is None
    short = Scaling(np.ones((1, 3), np.int8))
    changes = {
        "do not fit blk.7.attn_q.weight": with_scaling(record, "blk.7.attn_q.weight", short).keys(),
        f"do not fit {KEYS}": with_scaling(record, KEYS, short).keys(),
        "cannot be decompressed": {KEY_PREFIX + "table": array(Kind.UINT8, [1, 2, 3])},
        "Upgrade hf2gguf": {KEY_PREFIX + "version": 2},
    }
    files = [with_keys(scaled, tmp_path / f"{at}.gguf", keys) for at, keys in enumerate(changes.values())]
    for message, file, found in zip(changes, files, faults(llama / "base", *files), strict=True):
        (problem,) = check(file).problems
        assert message in problem and (found or "blk.7" in message)


@pytest.mark.sweep
def test_activations_are_rounded_after_the_transform(tmp_path):
    folder = tiny.build(tmp_path / "base", num_hidden_layers=1)

    def add_outliers(tensors):  # the model computes the same, but each group of 16 inputs has a large one
        tensors["model.layers.0.post_attention_layernorm.weight"][::16] *= 32
        for name in ("gate", "up"):
            tensors[f"model.layers.0.mlp.{name}_proj.weight"][:, ::16] /= 32

    tiny.edit_tensors(folder, add_outliers)
    plain = convert(folder, tmp_path / "plain.gguf", outtype="nvfp4").output
    scaled = convert(
        folder, tmp_path / "scaled.gguf", outtype="nvfp4", transform="scale", calibrate="builtin", **QUICK
    ).output
    harms = [
        next(it.kld for it in verdict.activations.tensors if it.name == "blk.0.ffn_up.weight")
        for verdict in verify(folder, [plain, scaled], activations=True, **QUICK).files
    ]
    assert 0 < harms[1] < harms[0] / 4


@pytest.mark.sweep
@pytest.mark.parametrize("transform", ["scale", "auto"])
@pytest.mark.parametrize("name", families.ROWS)
def test_every_family_passes_the_exact_checks(name, transform, tmp_path):
    folder = families.build(name, tmp_path)
    convert(folder, plain := tmp_path / "plain.gguf", outtype="f32", requantize=True)
    options = {"transform": transform, "imatrix": uneven_importance(plain, tmp_path / "matrix.gguf")}
    try:
        reports = convert(folder, tmp_path / "{ftype}.gguf", outtype=["f16", "q4_0"], requantize=True, **options)
    except Error as error:
        if "--transform" not in str(error):
            raise
        pytest.skip(str(error))
    for source in (folder, plain):
        assert faults(source, *(it.output for it in reports)) == ["", ""]


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["base", "none.gguf"])
def test_each_transform_passes_when_it_is_run(llama, source):
    verdicts = verify(llama / source, [llama / "scale.gguf", llama / "hadamard.gguf"], **QUICK).files
    assert all(it.passed and it.divergence.mean_kld < 1e-6 for it in verdicts)


def test_an_mtp_head(tmp_path, out):
    folder = families.build("qwen3_5_text", tmp_path)
    families.add_mtp("qwen3_5_text", folder)
    tiny.edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    convert(folder, tmp_path / "plain.gguf", mtp=True)
    matrix = uneven_importance(tmp_path / "plain.gguf", tmp_path / "matrix.gguf")
    convert(folder, out, mtp=True, outtype="q8_0", transform="auto", imatrix=matrix)
    for source in (folder, tmp_path / "plain.gguf"):
        (verdict,) = verify(source, out).files
        assert verdict.problems == [] and "hadamard" in verdict.transform.steps
