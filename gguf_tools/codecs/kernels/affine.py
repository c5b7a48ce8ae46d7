"""The search for types with a scale and a minimum: weight = step * code + base, for codes from 0 to `top`."""

import numpy as np

from ...common.arrays import Bytes, Floats
from .jit import helper
from .lanes import WIDTH, Lanes, floor, fma, lane, load, maximum, minimum, splat, where
from .tiles import (
    extremes,
    max_in_block,
    nearest_code,
    nearest_f16,
    reciprocal,
    round_up_to_f16,
    store_f16,
    sum_in_block,
    trials,
    weight_at,
)

# Each trial places a sub-block's lowest value this far from code 0, and its highest this far from the top code.
_SPANS = np.array(
    [
        *[(0, 0), (0, -0.7), (0.7, 0), (0.3, -0.3), (-0.3, 0.3), (-0.3, -0.3), (0.3, 0.3)],
        *[(0, 0.6), (-0.6, 0), (0, -0.35), (0.35, 0), (-0.7, 0.7), (0.4, -0.8), (0.8, -0.4)],
    ],
    np.float32,
)
_NOISE = 1e-5  # the share of a float32 sum that may be rounding error
_RIDGE = 1.0001  # keeps a least-squares fit solvable when its two unknowns have the same effect


@helper
def best_line(
    tile: Floats, weights: Floats | None, length: int, top: float, highest_base: float
) -> tuple[Lanes, Lanes, Lanes]:
    """Round in several ways, fit a line to each by least squares, and keep the best.

    Returns each sub-block's step, its base, which is at most `highest_base`, and its mean code.
    """
    low, high = extremes(tile, length)
    low = minimum(low, highest_base)
    per_range = reciprocal(high - low)
    total = mass = splat(0.0)
    for element in range(length):
        total = fma(weight_at(weights, element), load(tile, element * WIDTH), total)
        mass = mass + weight_at(weights, element)
    per_mass = reciprocal(mass)

    step = base = mean_code = splat(0.0)
    best, count = splat(-np.inf), trials(weights, 7, len(_SPANS))
    for trial in range(count + 1):
        if trial < count:
            first, last = _SPANS[trial, 0], top + _SPANS[trial, 1]
            gain = per_range * (last - first)
            shift = first - low * gain
        else:  # round once more, with the best line so far
            gain = reciprocal(step)
            shift = -base * gain
        codes = squares = products = splat(0.0)
        for element in range(length):
            x = load(tile, element * WIDTH)
            code = nearest_code(fma(x, gain, shift), 0.0, top)
            weighted = weight_at(weights, element) * code
            codes = codes + weighted
            squares = fma(weighted, code, squares)
            products = fma(weighted, x, products)
        new_mean = codes * per_mass
        spread = squares - new_mean * codes
        # Where all codes are equal, the spread is only rounding noise.
        new_step = where(
            spread > squares * _NOISE,
            maximum((products - new_mean * total) * reciprocal(spread), 0.0),
            (high - low) * (1 / top),
        )
        new_base = total * per_mass - new_step * new_mean
        new_step = where(new_base > highest_base, products * reciprocal(squares), new_step)
        new_base = minimum(new_base, highest_base)
        # The error is the sum of squares less this, so the largest is the best.
        explained = new_step * products + new_base * total
        better = explained > best
        best = where(better, explained, best)
        mean_code = where(better, new_mean, mean_code)
        step = where(better, new_step, step)
        base = where(better, new_base, base)
    return step, base, mean_code


@helper
def _error(tile: Floats, weights: Floats | None, length: int, step: Lanes, depth: Lanes, top: float) -> Lanes:
    """The weighted squared error of each sub-block, when its base is -`depth`."""
    gain = reciprocal(step)
    error = splat(0.0)
    for element in range(length):
        x = load(tile, element * WIDTH) + depth
        miss = fma(nearest_code(x * gain, 0.0, top), -step, x)
        error = fma(weight_at(weights, element) * miss, miss, error)
    return error


@helper
def _refitted(
    tile: Floats, weights: Floats | None, length: int, top: float, d: Lanes, dmin: Lanes, scales: Lanes, minimums: Lanes
) -> tuple[Lanes, Lanes]:
    """Fit d and dmin again to the rounded scales, so that their rounding spares the weights that matter most."""
    if weights is None:
        return d, dmin
    gain = reciprocal(d * scales)
    mass = codes = squares = misses = products = splat(0.0)
    for element in range(length):
        x = fma(dmin, minimums, load(tile, element * WIDTH))
        weight = weight_at(weights, element)
        code = nearest_code(x * gain, 0.0, top)
        miss = weight * fma(code, -d * scales, x)
        mass = mass + weight
        codes = fma(weight, code, codes)
        squares = fma(weight * code, code, squares)
        misses, products = misses + miss, fma(miss, code, products)
    per_squares = reciprocal(sum_in_block(squares * scales * scales, length))
    cross = sum_in_block(codes * scales * minimums, length)
    own = sum_in_block(mass * minimums * minimums, length)
    pull = sum_in_block(products * scales, length)
    # The small addition keeps dmin still where d alone can do the same.
    freedom = own * _RIDGE - cross * cross * per_squares
    change = (cross * pull * per_squares - sum_in_block(misses * minimums, length)) * reciprocal(freedom)
    new_dmin = nearest_f16(maximum(dmin + change, 0.0))
    return nearest_f16(d + (pull + cross * (new_dmin - dmin)) * per_squares), new_dmin


@helper
def two_levels(
    tile: Floats, weights: Floats | None, length: int, top: float, most: float
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Search for a K type, where step = d * scale and base = -dmin * minimum.

    Returns d, dmin, and each sub-block's scale and minimum, which are whole numbers up to `most`.
    """
    step, base, mean_code = best_line(tile, weights, length, top, 0.0)
    d = round_up_to_f16(max_in_block(step, length) * (1 / most))
    dmin = round_up_to_f16(max_in_block(abs(base), length) * (1 / most))

    per_dmin = reciprocal(dmin)
    scale_below = floor(step * reciprocal(d))
    scales = minimums = splat(0.0)
    least = splat(np.inf)
    for trial in range(4):  # the scale rounded down and up, each with the minimum rounded down and up
        scale = minimum(scale_below + (trial >> 1), most)
        # A rounded scale tilts the line; turning it about its mean keeps the fit.
        depth = (d * scale - step) * mean_code - base
        offset = nearest_code(floor(depth * per_dmin) + (trial & 1), 0.0, most)
        error = _error(tile, weights, length, d * scale, dmin * offset, top)
        better = error < least
        least = minimum(error, least)
        scales = where(better, scale, scales)
        minimums = where(better, offset, minimums)
    d, dmin = _refitted(tile, weights, length, top, d, dmin, scales, minimums)
    return d, dmin, scales, minimums


@helper
def store_scales(out: Bytes, at: int, half: int, d: Lanes, dmin: Lanes, scales: Lanes, minimums: Lanes) -> bool:
    """Write the 16 bytes that open a super-block of Q4_K or Q5_K; false if its values are too large for the type."""
    # Sub-blocks 0 to 3 have their six bits in one byte. Those of 4 to 7 are a nibble, and two bits atop those bytes.
    for j in range(4):
        low, high = half * 8 + j, half * 8 + j + 4
        high_scale = int(lane(scales, high))
        high_minimum = int(lane(minimums, high))
        out[at + 4 + j] = int(lane(scales, low)) | (high_scale >> 4) << 6
        out[at + 8 + j] = int(lane(minimums, low)) | (high_minimum >> 4) << 6
        out[at + 12 + j] = (high_scale & 15) | (high_minimum & 15) << 4
    return store_f16(out, at, lane(d, half * 8)) and store_f16(out, at + 2, lane(dmin, half * 8))


@helper
def codes_at(values: Floats, index: int, gains: Lanes, depths: Lanes, sub_block: int, top: float) -> Lanes:
    """The codes of 16 neighbouring weights, rounded as the search rounded them."""
    return nearest_code((load(values, index) + lane(depths, sub_block)) * lane(gains, sub_block), 0.0, top)
