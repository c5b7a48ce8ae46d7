"""The search for types with a scale and a minimum: weight = step * code + base, for codes from 0 to `top`."""

from typing import TypeAlias

import numpy as np

from ...common.arrays import Bytes, Floats
from .coarse import reach_of, rounded_sums, take_in
from .jit import helper
from .lanes import WIDTH, Lanes, floor, fma, lane, load, maximum, minimum, scratch, splat, where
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
)

# A coarse copy's lowest value, places per value, values per place, and its sums of weights and of weighted places.
Coarse: TypeAlias = tuple[Lanes, Lanes, Lanes, Lanes, Lanes]
# Of one way of rounding, the weighted sums of 1, code, code * code, miss, miss * code and miss * miss.
Fit: TypeAlias = tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes]

# Each trial places a sub-block's lowest value this far from code 0, and its highest this far from the top code.
_SPANS = np.array(
    [
        *[(0, 0), (0, -0.7), (0.7, 0), (0.3, -0.3), (-0.3, 0.3), (-0.3, -0.3), (0.3, 0.3)],
        *[(0, 0.6), (-0.6, 0), (0, -0.35), (0.35, 0), (-0.7, 0.7), (0.4, -0.8), (0.8, -0.4)],
    ],
    np.float32,
)
_PLAIN_TRIALS = 7
_NARROWEST = 1e-20
_NOISE = 1e-5  # the share of a float32 sum that may be rounding error
_RIDGE = 1.0001  # keeps a least-squares fit solvable when its two unknowns have the same effect


@helper
def _line_of(
    codes: Lanes, squares: Lanes, products: Lanes, mass: Lanes, total: Lanes, even_step: Lanes, highest_base: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """The step, the base and the mean code of the least-squares line, from weighted sums."""
    per_mass = reciprocal(mass)
    mean_code = codes * per_mass
    spread = squares - mean_code * codes
    # Where all codes are equal, the spread is only rounding noise.
    step = where(spread > squares * _NOISE, maximum((products - mean_code * total) / spread, 0.0), even_step)
    base = total * per_mass - step * mean_code
    step = where(base > highest_base, maximum((products - highest_base * codes) * reciprocal(squares), 0.0), step)
    return step, minimum(base, highest_base), mean_code


@helper
def _best_sums(
    coarse: Floats, weights: Floats | None, length: int, top: float, mass: Lanes, total: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Round in several ways, and keep the sums of that whose line explains the most."""
    per_mass, reach = reciprocal(mass), reach_of(top)
    best, best_codes, best_squares, best_products = splat(-1.0), splat(0.0), splat(0.0), splat(0.0)
    for trial in range(trials(weights, _PLAIN_TRIALS, len(_SPANS))):
        first, last = _SPANS[trial, 0], top + _SPANS[trial, 1]
        gain = (last - first) * (1 / reach)
        codes, squares, products = rounded_sums(coarse, weights, length, top, splat(gain), splat((first + 0.5) / gain))
        mean_code = codes * per_mass
        shared = fma(-mean_code, total, products)
        explained = shared * shared / maximum(fma(-mean_code, codes, squares), 0.5)
        better = explained > best
        best, best_codes = maximum(explained, best), where(better, codes, best_codes)
        best_squares, best_products = where(better, squares, best_squares), where(better, products, best_products)
    return best_codes, best_squares, best_products


@helper
def _true_line(
    tile: Floats, weights: Floats, length: int, top: float, step: Lanes, base: Lanes, highest_base: float
) -> tuple[Lanes, Lanes, Lanes]:
    """Round with a line and fit it again, by the true weights, whose range the coarse ones cannot hold."""
    gain = reciprocal(step)
    shift = -base * gain
    mass = total = codes = squares = products = splat(0.0)
    for element in range(length):
        x, weight = load(tile, element * WIDTH), load(weights, element * WIDTH)
        code = nearest_code(fma(x, gain, shift), 0.0, top)
        weighted = weight * code
        mass, total, codes = mass + weight, fma(weight, x, total), codes + weighted
        squares, products = fma(weighted, code, squares), fma(weighted, x, products)
    return _line_of(codes, squares, products, mass, total, step, splat(highest_base))


@helper
def best_line(
    tile: Floats, coarse: Floats, weights: Floats | None, length: int, top: float, highest_base: float
) -> tuple[Lanes, Lanes, Lanes, Coarse]:
    """Round in several ways, fit a line to the best by least squares, then round with that and fit once more.

    Returns each sub-block's step, its base, which is at most `highest_base`, its mean code, and its `coarse` copy's
    frame.
    """
    low, high = extremes(tile, length)
    low = minimum(low, highest_base)
    span = maximum(maximum(high - low, abs(low) * (1 / 1024)), _NARROWEST)
    unit, per_unit = reach_of(top) / span, span * (1 / reach_of(top))
    mass, total = take_in(coarse, tile, weights, length, top, low, unit)

    even_step, highest = splat(reach_of(top) / top), minimum((highest_base - low) * unit, 1e9)
    codes, squares, products = _best_sums(coarse, weights, length, top, mass, total)
    step, base, mean_code = _line_of(codes, squares, products, mass, total, even_step, highest)
    if weights is None:
        codes, squares, products = rounded_sums(coarse, weights, length, top, reciprocal(step), fma(step, 0.5, -base))
        step, base, mean_code = _line_of(codes, squares, products, mass, total, even_step, highest)
    is_flat = high <= low
    step, base = where(is_flat, 0.0, step * per_unit), where(is_flat, low, fma(base, per_unit, low))
    base = minimum(base, highest_base)
    if weights is not None:
        step, base, mean_code = _true_line(tile, weights, length, top, step, base, highest_base)
    return step, base, mean_code, (low, unit, per_unit, mass, total)


@helper
def _misses(tile: Floats, weights: Floats, length: int, top: float, step: Lanes, depth: Lanes) -> Fit:
    """Round with a line whose base is -`depth`, by the true weights."""
    gain = reciprocal(step)
    mass = codes = squares = misses = products = error = splat(0.0)
    for element in range(length):
        x, weight = load(tile, element * WIDTH) + depth, load(weights, element * WIDTH)
        code = nearest_code(x * gain, 0.0, top)
        miss = fma(code, -step, x)
        weighted_code, weighted_miss = weight * code, weight * miss
        mass, codes, squares = mass + weight, codes + weighted_code, fma(weighted_code, code, squares)
        misses, products = misses + weighted_miss, fma(weighted_miss, code, products)
        error = fma(weighted_miss, miss, error)
    return mass, codes, squares, misses, products, error


@helper
def _coarse_misses(coarse: Floats, frame: Coarse, length: int, top: float, step: Lanes, depth: Lanes) -> Fit:
    """As `_misses` with no weights, from the coarse copy. The error lacks a constant."""
    low, unit, per_unit, mass, total = frame
    step, base = step * unit, (-depth - low) * unit
    codes, squares, products = rounded_sums(coarse, None, length, top, reciprocal(step), fma(step, 0.5, -base))
    misses = total - fma(step, codes, base * mass)
    by_codes = products - fma(step, squares, base * codes)
    error = -fma(step, by_codes + products, base * (misses + total))
    return mass, codes, squares, misses * per_unit, by_codes * per_unit, error * per_unit * per_unit


@helper
def _deepened(fit: Fit, change: Lanes) -> Fit:
    """The fit of the same codes when the base is lower by `change`."""
    mass, codes, squares, misses, products, error = fit
    new_misses = fma(change, mass, misses)
    return mass, codes, squares, new_misses, fma(change, codes, products), fma(change, misses + new_misses, error)


@helper
def _refitted(fit: Fit, length: int, d: Lanes, dmin: Lanes, scales: Lanes, minimums: Lanes) -> tuple[Lanes, Lanes]:
    """Fit d and dmin again to the rounded scales, so that their rounding spares the weights that matter most."""
    mass, codes, squares, misses, products, _ = fit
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
    coarse = scratch()
    step, base, mean_code, frame = best_line(tile, coarse, weights, length, top, 0.0)
    d = round_up_to_f16(max_in_block(step, length) * (1 / most))
    dmin = round_up_to_f16(max_in_block(abs(base), length) * (1 / most))

    per_dmin, scale_below, zero = reciprocal(dmin), floor(step * reciprocal(d)), splat(0.0)
    scales = minimums = zero
    best = zero, zero, zero, zero, zero, splat(np.inf)
    for trial in range(4):  # the scale and the minimum, each rounded down and up
        scale = minimum(scale_below + (trial & 1), most)
        # A rounded scale tilts the line; turning it about its mean keeps the fit.
        depth = (d * scale - step) * mean_code - base
        offset = nearest_code(floor(depth * per_dmin) + (trial >> 1), 0.0, most)
        if weights is None:
            fit = _coarse_misses(coarse, frame, length, top, d * scale, dmin * offset)
        else:
            fit = _misses(tile, weights, length, top, d * scale, dmin * offset)
        # These codes may fit better with another minimum.
        moved = nearest_code(fma(-fit[3] * reciprocal(fit[0]), per_dmin, offset), 0.0, most)
        fit = _deepened(fit, (moved - offset) * dmin)
        better = fit[5] < best[5]
        scales, minimums = where(better, scale, scales), where(better, moved, minimums)
        best = _either(better, fit, best)
    d, dmin = _refitted(best, length, d, dmin, scales, minimums)
    return d, dmin, scales, minimums


@helper
def _either(mask: Lanes, first: Fit, second: Fit) -> Fit:
    """The first fit in the lanes where the comparison `mask` holds, and the second in the others."""
    return (
        first[0],
        where(mask, first[1], second[1]),
        where(mask, first[2], second[2]),
        where(mask, first[3], second[3]),
        where(mask, first[4], second[4]),
        where(mask, first[5], second[5]),
    )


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
