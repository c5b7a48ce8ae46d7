"""Decide whether a tensor holds the source's values: exactly where its type can, and else within its rounding."""

import math
from collections.abc import Iterator

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.container import types
from gguf_tools.tensors.names import is_refused_scale, scale_name
from gguf_tools.tensors.rounding_error import largest_matrix_error, usual_error

from .differences import Mismatch
from .distances import Distance, finest_steps
from .pairing import Pair

_SCALE_ROUNDING = 1e-6  # one producer stores the reciprocal
_HALF_AN_E4M3_STEP = 1 / 16


def relative_error(distance: Distance) -> float:
    """The RMS of the difference over the RMS of the source."""
    return math.sqrt(float(distance.squared_error.sum()) / max(float(distance.squared_size.sum()), 1e-30))


def value_differences(name: str, pair: Pair, distance: Distance) -> Iterator[Mismatch]:
    """How one tensor and its scales differ from the source's."""
    kind = pair.found.type
    assert kind
    yield from _input_scale_differences(name, pair, is_copy=distance.has_same_blocks)
    if distance.has_same_blocks:
        yield from _scale_differences(name, pair)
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


def _input_scale_differences(name: str, pair: Pair, *, is_copy: bool) -> Iterator[Mismatch]:
    """A copied weight keeps the source's. Any other comes from calibration, and need only be a possible one."""
    found, expected, input_name = pair.found.input_scale, pair.expected.input_scale, scale_name(name, ".input_scale")
    if expected is None or not is_copy:
        if found is not None and not (np.isfinite(found) & (found > 0)).all():
            yield Mismatch((input_name,), f"{input_name} is not finite and positive.")
    elif found is not None:
        if not _are_equal(found, expected):
            yield Mismatch((input_name,), f"{input_name} is not the source's.")
    # An absent one counts as 1, and llama.cpp refuses that of fused experts.
    elif not (_are_equal(np.ones_like(expected), expected) or is_refused_scale(input_name)):
        yield Mismatch((input_name,), f"{input_name} is missing.")


def _are_equal(found: Floats, expected: Floats) -> bool:
    return np.allclose(found, expected, rtol=_SCALE_ROUNDING, atol=0)


def _furthest_from_one(factors: np.ndarray) -> float:
    return float(factors[np.argmax(np.abs(factors - 1))])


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
