"""F8_E4M3 as an output type."""

import numpy as np
import pytest
import torch

from gguf_tools import check, requantize
from gguf_tools.codecs.coding import encode
from gguf_tools.container.parts import read_model
from gguf_tools.container.types import F8_E4M3
from gguf_tools.planning import peaks
from gguf_tools.planning.global_scales import with_global_scales
from gguf_tools.planning.model_spec import ModelSpec
from gguf_tools.planning.plan import planned
from gguf_tools.planning.reasons import Cause, Reason
from gguf_tools.tensors.sources import constant
from gguf_tools.workers.threads import on_threads
from hf2gguf import convert, verify
from tests.support import families, ggufs, libllama, metrics, tiny

UP = "blk.0.ffn_up.weight"
ROUNDING = 0.03  # three bits of mantissa leave 0.0265


def test_fp8_rounds_as_torch_does():
    # Every BF16 up to the tie between 448 and NaN's code, which has all the ties, and its neighbours in float32.
    bits = np.arange(0x43E8 + 1, dtype=np.int32) << 16
    sizes = np.concatenate([bits, bits[1:] - 1, bits[:-1] + 1]).view(np.float32)
    values = np.stack([sizes, -sizes])
    expected = torch.from_numpy(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    assert np.array_equal(encode(F8_E4M3, values), expected)
    with pytest.raises(OverflowError):
        encode(F8_E4M3, np.array([[-464.1]], np.float32))


def test_llama_cpp_computes_the_source_from_fp8(clean, clean_gguf, tmp_path, out):
    report = convert(clean, out, outtype="f8_e4m3")
    matrices = {it.name: it.type for it in report.tensors if len(it.shape) == 2}
    assert matrices == dict.fromkeys(matrices, "F8_E4M3") | {"token_embd.weight": "Q8_0"}
    assert report.file_type == "F8_E4M3" and not report.warnings
    assert metrics.distance(libllama.logits(out, tiny.TOKENS), libllama.logits(clean_gguf, tiny.TOKENS)) < 0.15
    assert verify(clean, out).passed
    requantize(clean_gguf, again := tmp_path / "again.gguf", types_from=out)
    assert again.read_bytes() == out.read_bytes()


@pytest.mark.parametrize("name", ["gemma4_text moe", "deepseek_v2"])
def test_fp8_is_written_only_with_a_scale_that_applies(name, tmp_path, out):
    folder = families.build(name, tmp_path)
    report, kinds = convert(folder, out, outtype="f8_e4m3"), ggufs.types(out)
    assert kinds["blk.1.ffn_down_exps.weight"] == "F8_E4M3" and check(out).passed
    assert all(it.replace(".weight", ".scale") in kinds for it, kind in kinds.items() if kind == "F8_E4M3")
    assert any(it.action == "fallback" and "no scale" in it.reason for it in report.tensors)
    requantize(out, decoded := tmp_path / "decoded.gguf", type="f32", include=["token_embd"])
    assert metrics.typical_distance(libllama.logits(out, tiny.TOKENS), libllama.logits(decoded, tiny.TOKENS)) < 0.05


def test_a_file_for_another_runtime_gets_no_fp8(tmp_path, out):
    source = ggufs.write(tmp_path / "other.gguf", {UP: ggufs.random(32, 64)}, "other")
    report = requantize(source, out, type="f8_e4m3", include=[UP])
    assert ggufs.types(out) == {UP: "Q8_0"} and "no-scale" in [it.code for it in report.diagnostics]


def test_an_importance_matrix_and_a_rotation_leave_fp8_rounded_to_nearest(clean, clean_gguf, tmp_path, out):
    sums = {name: np.ones(shape[-1], np.float32) for name, shape in ggufs.shapes(clean_gguf).items() if len(shape) == 2}
    matrix = ggufs.write_importance(tmp_path / "imatrix.gguf", sums)
    report = convert(clean, out, outtype="f8_e4m3", imatrix=matrix, transform="hadamard")
    assert ggufs.types(out)[UP] == "F8_E4M3" and "no-effect" in [it.code for it in report.diagnostics]


def scaled(values):
    return values / np.float32(peaks.scale_for([peaks.magnitudes_of(values, F8_E4M3)], F8_E4M3))


@pytest.mark.parametrize("size", [1e-9, 0.02, 3000])
@pytest.mark.parametrize("outlier", [1, 3000])
def test_the_scale_keeps_small_values_and_leaves_room_for_f16_sums(size, outlier):
    values = np.random.default_rng(0).standard_normal((64, 256), np.float32) * np.float32(size)
    values[:, 3] = size * outlier  # Llama 3 70B has such columns in its first layers
    values[::2, 4::2] = 0
    found = torch.from_numpy(scaled(values))
    rounded = found.to(torch.float8_e4m3fn).float()
    assert metrics.distance(rounded[:, 4:].numpy(), found[:, 4:].numpy()) < ROUNDING
    assert found[:, 4:].std() < 0.25


def test_the_scale_does_not_depend_on_how_it_is_measured(clean_gguf, monkeypatch):
    sizes = np.exp2(np.random.default_rng(0).integers(-9, 0, (3, 32, 1))) * [[[1]], [[8]], [[64]]]
    tensor = planned(UP, constant(UP, ggufs.random(3, 32, 64) * sizes), F8_E4M3, Reason(Cause.ALREADY))
    spec = ModelSpec(read_model(clean_gguf).metadata, [tensor], {})
    monkeypatch.setattr(peaks, "JOB_BYTES", 1024)
    (now,), (later,) = (with_global_scales(spec, [{UP: tensor}], run) for run in (on_threads(1), None))
    assert now[UP].divisors == tuple(later[UP].divisors) and len(set(now[UP].divisors)) == 3
