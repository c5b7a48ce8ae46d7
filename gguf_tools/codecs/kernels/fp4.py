"""Rounding to E2M1, whose sizes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""

import numpy as np

from ...common.arrays import Floats
from ..minifloats import E2M1
from .lanes import WIDTH, Lanes, fma, load, maximum, minimum, power_of_two_below, splat, where
from .marks import helper
from .tiles import weight_at

FP4_LEVELS = np.unique(E2M1) / 12 + 0.5  # -6 to 6, moved onto 0 to 1


@helper
def _nearest_size(size: Lanes) -> Lanes:
    # Next to this number a float32 steps as E2M1 does here, so the addition does the rounding.
    large = maximum(power_of_two_below(size), 1.0) * 2.0**22
    return minimum(size + large - large, 6.0)


@helper
def fp4_code(x: Lanes) -> Lanes:
    """The 4-bit code nearest to `x`: 0 to 7 for the sizes, plus 8 if it is negative."""
    size = _nearest_size(minimum(abs(x), 6.0))
    # From size to code is three straight lines, each flatter than the last, so the lowest one applies.
    code = minimum(minimum(size * 2.0, size + 2.0), fma(size, 0.5, 4.0))
    return where(x < -0.25, code + 8.0, code)


@helper
def fp4_error(tile: Floats, weights: Floats | None, length: int, scale: Lanes) -> Lanes:
    """The weighted squared error of each sub-block, when it is rounded with `scale`."""
    gain = 1.0 / scale
    error = splat(0.0)
    for element in range(length):
        size = abs(load(tile, element * WIDTH))
        miss = fma(_nearest_size(size * gain), -scale, size)
        error = fma(weight_at(weights, element) * miss, miss, error)
    return error
