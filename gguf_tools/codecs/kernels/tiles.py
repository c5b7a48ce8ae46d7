"""Steps that the block encoders share. A tile holds 16 sub-blocks, one to a lane, element by element."""

import numpy as np

from ...arrays import Bytes, Floats
from .jit import helper
from .lanes import (
    WIDTH,
    Lanes,
    floor,
    load,
    maximum,
    minimum,
    power_of_two_below,
    rint,
    splat,
    transpose_8x8,
    where,
)

F16_MAX = 65504.0


@helper
def fill_half(tile: Floats, half: int, values: Floats, start: int, length: int) -> None:
    """Put the 8 sub-blocks of `length` values that begin at `start` in one half of the lanes."""
    for element in range(0, length, 8):
        transpose_8x8(values, start + element, length, tile, element * WIDTH + half * 8)


@helper
def extremes(tile: Floats, length: int) -> tuple[Lanes, Lanes]:
    low = high = load(tile, 0)
    for element in range(1, length):
        x = load(tile, element * WIDTH)
        low, high = minimum(x, low), maximum(x, high)
    return low, high


@helper
def nearest_code(x: Lanes, low: float, high: float) -> Lanes:
    return rint(minimum(maximum(x, low), high))


@helper
def reciprocal(x: Lanes) -> Lanes:
    """1 / x; 0 where x is too small for any f16 scale to represent."""
    return where(abs(x) > 1e-12, 1.0 / x, splat(0.0))


@helper
def round_up_to_f16(x: Lanes) -> Lanes:
    """Upwards, so that a scale neither clips its largest value nor flushes to zero. `x` is not negative."""
    step = maximum(power_of_two_below(x) * 2.0**-10, 2.0**-24)
    return abs(floor(-x / step)) * step


@helper
def store_f16(out: Bytes, index: int, scale: np.float32) -> bool:
    """Store a result of `round_up_to_f16`; false if it is beyond the range of f16."""
    if not scale <= F16_MAX:
        return False
    if scale < 2.0**-14:  # noqa: SIM108
        bits = int(scale * 2.0**24)
    else:
        bits = (np.float32(scale).view(np.int32) >> 13) - (112 << 10)  # type: ignore[assignment]
    out[index], out[index + 1] = bits & 0xFF, bits >> 8
    return True
