"""Steps that the block encoders share. A tile holds 16 sub-blocks, one to a lane, element by element."""

from typing import Any

import numpy as np

from ...common.arrays import Bytes, Floats
from .lanes import (
    WIDTH,
    Lanes,
    as_bits,
    floor,
    fma,
    load,
    max_of_halves,
    maximum,
    minimum,
    power_of_two_below,
    rint,
    splat,
    sum_of_halves,
    swap_halves,
    transpose_16x16,
    where,
)
from .marks import helper

F16_MAX = 65504.0
_F16_SMALLEST_NORMAL = 2.0**-14
_F16_SMALLEST = 2.0**-24
_F16_EPSILON = 2.0**-10
_F16_REBIAS = 112 << 10  # float32's exponent bias is 127, and f16's is 15
_NEGLIGIBLE = 1e-12
_MOST_SQUARES = 2.0**85


@helper
def fill(tile: Floats, values: Floats, start: int, length: int) -> bool:
    """Take in the 16 sub-blocks of `length` values that begin at `start`. False if one is not finite, or far too large.

    The check is made here, because a pass of its own over the memory would cost a fifth as much as a simple encoder.
    """
    for element in range(0, length, WIDTH):
        transpose_16x16(values, start + element, length, tile, element * WIDTH)
    even = odd = splat(0.0)
    for at in range(0, length * WIDTH, 2 * WIDTH):
        first, second = load(tile, at), load(tile, at + WIDTH)
        even, odd = fma(first, first, even), fma(second, second, odd)
    return is_searchable(even + odd)


@helper
def is_searchable(squares: Lanes) -> bool:
    """Whether every lane's sum of squares is so small that all sums in a search for scales stay finite."""
    return bool(as_bits(squares < _MOST_SQUARES) == 0xFFFF)


def weights_of_tile(weights: Floats | None, start: int) -> Any:
    """The weights of the tile that begins at `start`, from those that `coding` has laid out as tiles.

    It is None if there are none, so that the compiler drops all that would use them.
    """
    raise NotImplementedError("only compiled code calls it, and `compiler.py` defines it for that")


@helper
def weight_at(weights: Floats | None, element: int) -> Lanes:
    """The importance of one element of each sub-block; 1 if there are no weights."""
    if weights is None:
        return splat(1.0)
    return load(weights, element * WIDTH)


@helper
def trials(weights: Floats | None, plain: int, weighted: int) -> int:
    """How many scales to try. Weights make the error jump about from one to the next, so more trials pay."""
    return plain if weights is None else weighted


@helper
def extremes(tile: Floats, length: int) -> tuple[Lanes, Lanes]:
    """The lowest and the highest value of each sub-block."""
    low = high = load(tile, 0)
    for element in range(1, length):
        x = load(tile, element * WIDTH)
        low, high = minimum(x, low), maximum(x, high)
    return low, high


@helper
def max_in_block(x: Lanes, length: int) -> Lanes:
    """The maximum over a super-block of 256: half the lanes for sub-blocks of 32, and all of them for those of 16."""
    return max_of_halves(x if length == 32 else maximum(x, swap_halves(x)))


@helper
def sum_in_block(x: Lanes, length: int) -> Lanes:
    """The sum over a super-block of 256, in each of its lanes, for sub-blocks of `length`."""
    return sum_of_halves(x if length == 32 else x + swap_halves(x))


@helper
def nearest_code(x: Lanes, low: float, high: float) -> Lanes:
    """The whole number from `low` to `high` that is nearest to `x`."""
    return rint(minimum(maximum(x, low), high))


@helper
def reciprocal(x: Lanes) -> Lanes:
    """1 / x; 0 where x is too small for any f16 scale to represent."""
    return where(abs(x) > _NEGLIGIBLE, 1.0 / x, splat(0.0))


@helper
def _f16_step(x: Lanes) -> Lanes:
    """The distance between neighbouring f16 values around `x`."""
    return maximum(power_of_two_below(x) * _F16_EPSILON, _F16_SMALLEST)


@helper
def round_up_to_f16(x: Lanes) -> Lanes:
    """Round to f16 away from zero, so that a scale neither clips its largest value nor flushes to zero."""
    size = abs(floor(-abs(x) / _f16_step(x))) * _f16_step(x)
    return where(x < 0.0, -size, size)


@helper
def nearest_f16(x: Lanes) -> Lanes:
    """The nearest value that an f16 can hold, ties to even."""
    return rint(x / _f16_step(x)) * _f16_step(x)


@helper
def round_to_f16(x: Lanes) -> Lanes:
    """Round to the nearest f16; but up among the subnormals, whose steps are too coarse to risk clipping."""
    return where(abs(x) < _F16_SMALLEST_NORMAL, round_up_to_f16(x), nearest_f16(x))


@helper
def store_f16(out: Bytes, index: int, scale: np.float32) -> bool:
    """Store a value that is already rounded to f16; false if it is beyond the range of f16."""
    size = np.float32(abs(scale))
    if not size <= F16_MAX:
        return False
    if size < _F16_SMALLEST_NORMAL:
        bits = int(size * (1 / _F16_SMALLEST))
    else:
        bits = int(np.float32(size).view(np.int32) >> 13) - _F16_REBIAS
    sign = 0x80 if scale < 0 else 0
    out[index] = bits & 0xFF
    out[index + 1] = (bits >> 8) | sign
    return True


@helper
def store_little_endian(out: Bytes, index: int, number: int, count: int) -> None:
    """Store a whole number in `count` bytes."""
    for byte in range(count):
        out[index + byte] = number >> 8 * byte & 0xFF
