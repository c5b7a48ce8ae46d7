"""Decide whether a tensor holds the source's values: exactly where its type can, and else within its rounding."""

import math
from collections.abc import Iterator

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.container import types
from gguf_tools.runtimes.precision import PREC_A4_KEY
from gguf_tools.tensors.names import scale_name
from gguf_tools.tensors.rounding_error import largest_matrix_error, usual_error

from .differences import Mismatch
from .distances import Distance, finest_steps
from .pairing import Pair

_SCALE_ROUNDING = 1e-6  # one producer stores the reciprocal
_HALF_AN_E4M3_STEP = 1 / 16


def relative_error(distance: Distance) -> float:
    """The RMS of the difference over the RMS of the source."""
    return math.sqrt(float(distance.squared_error.sum()) / max(float(distance.squared_size.sum()), 1e-30))


def value_differences(name: str, pair: Pair, distance: Distance, *, file_has_tags: bool) -> Iterator[Mismatch]:
    """How one tensor, its scales and its activation precision tag differ from the source's."""
    kind = pair.found.type
    assert kind
    if distance.has_same_blocks:
        yield from _scale_differences(name, pair)
        if kind.is_fp4 and pair.found.a4 != pair.expected.a4:
            yield _tag_difference(name, pair, file_has_tags)
        return
    names = (name,) if pair.found.scale is None else (name, scale_name(name))
    if fault := _quantized_fault(pair, distance) if kind.is_quantized else _float_fault(pair, distance):
        yield Mismatch(names, f"{name} is not the source's: {fault}.")


def _scale_differences(name: str, pair: Pair) -> Iterator[Mismatch]:
    """For a weight with the source's own blocks. A scale that is absent counts as 1."""
    found, expected = pair.found, pair.expected
    scale, wanted = found.global_scale(), expected.global_scale()
    if not _are_equal(scale, wanted):
        factor = _furthest_from_one(scale / np.where(wanted == 0, 1, wanted))
        cause = "is missing" if found.scale is None else "is wrong"
        text = f"{name} is not the source's: it holds {factor:.3g} times those values, as {scale_name(name)} {cause}."
        yield Mismatch((scale_name(name), name), text)
    input_name = scale_name(name, ".input_scale")
    if found.input_scale is None and input_name.endswith("ffn_gate_up_exps.input_scale"):
        return  # llama.cpp refuses that one
    ones = np.ones(1, np.float32)
    input_scale = ones if found.input_scale is None else found.input_scale
    if not _are_equal(input_scale, ones if expected.input_scale is None else expected.input_scale):
        fault = "is missing" if found.input_scale is None else "is not the source's"
        yield Mismatch((input_name,), f"{input_name} {fault}.")


def _are_equal(found: Floats, expected: Floats) -> bool:
    return np.allclose(found, expected, rtol=_SCALE_ROUNDING, atol=0)


def _furthest_from_one(factors: np.ndarray) -> float:
    return float(factors[np.argmax(np.abs(factors - 1))])


def _tag_difference(name: str, pair: Pair, file_has_tags: bool) -> Mismatch:
    if not pair.found.a4:
        text = f"{name} is tagged W4A8, though the source was calibrated for 4-bit activations."
        return Mismatch((PREC_A4_KEY, name), text)
    if pair.found.type == types.MXFP4 and not file_has_tags:  # as llama.cpp's converter writes gpt-oss
        text = "The file has no activation precision tags, so its MXFP4 weights get 4-bit activations on Blackwell."
        return Mismatch((PREC_A4_KEY,), text, is_fault=False)
    return Mismatch((PREC_A4_KEY, name), f"{name} may use 4-bit activations, which the source was not calibrated for.")


def _float_fault(pair: Pair, distance: Distance) -> str | None:
    if not distance.unequal_values:
        return None
    count = math.prod(pair.found.source.shape)
    return f"{distance.unequal_values:,} of its {count:,} values differ, {_likely_cause(distance)}"


def _quantized_fault(pair: Pair, distance: Distance) -> str | None:
    """Rounding leaves an error that the type bounds, and a gain that this error bounds."""
    source, kind = pair.found.source, pair.found.type
    assert kind
    size, error = np.sqrt(distance.squared_size), np.sqrt(distance.squared_error)
    finest = finest_steps(pair) * math.sqrt(source.matrix_rows * source.row_length)
    most_error = largest_matrix_error(kind) * size + finest
    with np.errstate(all="ignore"):
        gain = distance.product / distance.squared_size
        scatter = np.sqrt(np.maximum(distance.squared_error / distance.squared_size - (gain - 1) ** 2, 0))
    # Values that already lie on a grid scatter less than others, and are shifted just as much.
    scatter = np.maximum(scatter, 0.7 * usual_error(kind))
    # Clipping shifts the gain by a share of the error, and a least-squares fit shrinks it by the error's square.
    shift = 0.005 + 0.25 * scatter
    if kind.is_fp4 and types.NVFP4.name in pair.expected.source.stored_as:
        shift += _HALF_AN_E4M3_STEP  # from one FP4 grid to another, most groups may round the same way
    is_off_scale = ((gain > 1 + shift) | (gain < 1 - shift - 2 * scatter**2)) & (size > 4 * finest)
    if is_off_scale.any() or not (error <= most_error).all():
        return f"it is further off than {kind.name} explains, {_likely_cause(distance)}"
    if distance.foreign_rows:
        return f"{distance.foreign_rows:,} of its {source.rows:,} rows hold other values"
    return None


def _likely_cause(distance: Distance) -> str:
    with np.errstate(all="ignore"):
        gain = _furthest_from_one(np.nan_to_num(distance.product / distance.squared_size, nan=1))
    error = f"with a relative error of {relative_error(distance):.2g}"
    if abs(gain) < 0.25:
        return f"{error}; its rows may be in another order"
    return f"{error}; it holds {gain:.3g} times those values" if abs(gain - 1) > 0.005 else error
