"""The search that Q4_K and Q5_K share: weight = d * scale * code - dmin * minimum, in sub-blocks of 32."""

import numpy as np

from ...arrays import Bytes, Floats
from .jit import helper
from .lanes import WIDTH, Lanes, floor, fma, lane, load, max_of_halves, maximum, minimum, splat, where
from .tiles import extremes, fill_half, nearest_code, reciprocal, round_up_to_f16, store_f16

LENGTH = 32
# Each trial places a sub-block's lowest value this far from code 0, and its highest this far from the top code.
_SPANS = np.array([(0, 0), (0, -0.7), (0.7, 0), (0.3, -0.3), (-0.3, 0.3), (-0.3, -0.3), (0.3, 0.3)], np.float32)


@helper
def _fit(tile: Floats, total: Lanes, gain: Lanes, shift: Lanes, top: float) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Round with x * gain + shift, then fit x = step * code + base by least squares, with base <= 0.

    Returns step, base, the mean code, and how much of the sum of squares the fit explains.
    """
    codes = squares = products = splat(0.0)
    for element in range(LENGTH):
        x = load(tile, element * WIDTH)
        code = nearest_code(fma(x, gain, shift), 0.0, top)
        codes += code
        squares = fma(code, code, squares)
        products = fma(code, x, products)
    mean_code = codes * (1 / LENGTH)
    step = maximum((products - mean_code * total) * reciprocal(squares - mean_code * codes), 0.0)
    base = total * (1 / LENGTH) - step * mean_code
    step = where(base > 0.0, products * reciprocal(squares), step)
    base = minimum(base, 0.0)
    return step, base, mean_code, step * products + base * total


@helper
def _best_line(tile: Floats, top: float) -> tuple[Lanes, Lanes, Lanes]:
    low, high = extremes(tile, LENGTH)
    low = minimum(low, 0.0)
    per_range = reciprocal(high - low)
    total = splat(0.0)
    for element in range(LENGTH):
        total += load(tile, element * WIDTH)

    step = base = mean_code = splat(0.0)
    best = splat(-1.0)
    for trial in range(len(_SPANS) + 1):
        if trial < len(_SPANS):
            first, last = _SPANS[trial, 0], top + _SPANS[trial, 1]
            gain = per_range * (last - first)
            shift = first - low * gain
        else:  # round once more, with the best line so far
            gain = reciprocal(step)
            shift = -base * gain
        new_step, new_base, new_mean_code, explained = _fit(tile, total, gain, shift, top)
        better = explained > best
        best, mean_code = where(better, explained, best), where(better, new_mean_code, mean_code)
        step, base = where(better, new_step, step), where(better, new_base, base)
    return step, base, mean_code


@helper
def _error(tile: Floats, step: Lanes, depth: Lanes, top: float) -> Lanes:
    gain = reciprocal(step)
    error = splat(0.0)
    for element in range(LENGTH):
        x = load(tile, element * WIDTH) + depth
        miss = fma(nearest_code(x * gain, 0.0, top), -step, x)
        error = fma(miss, miss, error)
    return error


@helper
def search(values: Floats, first: int, second: int, tile: Floats, top: float) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Find d, dmin and the 6-bit scales and minimums of two super-blocks, for codes from 0 to `top`."""
    fill_half(tile, 0, values, first * 256, LENGTH)
    fill_half(tile, 1, values, second * 256, LENGTH)
    step, base, mean_code = _best_line(tile, top)
    d = round_up_to_f16(max_of_halves(step) * (1 / 63))
    dmin = round_up_to_f16(max_of_halves(abs(base)) * (1 / 63))

    per_dmin = reciprocal(dmin)
    scale_below = floor(step * reciprocal(d))
    scales = minimums = splat(0.0)
    least = splat(np.inf)
    for trial in range(4):
        scale = minimum(scale_below + (trial >> 1), 63.0)
        # A rounded scale tilts the line; turning it about its mean keeps the fit.
        depth = (d * scale - step) * mean_code - base
        offset = nearest_code(floor(depth * per_dmin) + (trial & 1), 0.0, 63.0)
        error = _error(tile, d * scale, dmin * offset, top)
        better = error < least
        least, scales, minimums = minimum(error, least), where(better, scale, scales), where(better, offset, minimums)
    return d, dmin, scales, minimums


@helper
def store_scales(out: Bytes, at: int, half: int, d: Lanes, dmin: Lanes, scales: Lanes, minimums: Lanes) -> bool:
    """Write the 16 bytes that open a super-block; false if its values are too large for the type."""
    for j in range(4):
        low, high = half * 8 + j, half * 8 + j + 4
        high_scale, high_minimum = int(lane(scales, high)), int(lane(minimums, high))
        out[at + 4 + j] = int(lane(scales, low)) | (high_scale >> 4) << 6
        out[at + 8 + j] = int(lane(minimums, low)) | (high_minimum >> 4) << 6
        out[at + 12 + j] = (high_scale & 15) | (high_minimum & 15) << 4
    return store_f16(out, at, lane(d, half * 8)) and store_f16(out, at + 2, lane(dmin, half * 8))


@helper
def codes_at(values: Floats, index: int, gains: Lanes, depths: Lanes, sub_block: int, top: float) -> Lanes:
    """The codes of 16 neighbouring weights, rounded as the search rounded them."""
    return nearest_code((load(values, index) + lane(depths, sub_block)) * lane(gains, sub_block), 0.0, top)
