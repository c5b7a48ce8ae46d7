"""The search for types with a scale alone: weight = step * level.

Their levels reach further below zero than above, so the sign of the step decides which way the long end points.
`half` is the number of negative levels, or CURVED for the levels of IQ4.
"""

import numpy as np

from ...common.arrays import Floats
from .lanes import WIDTH, Lanes, floor, fma, load, minimum, splat, where
from .marks import helper
from .tiles import (
    extremes,
    max_in_block,
    nearest_code,
    nearest_f16,
    reciprocal,
    round_up_to_f16,
    sum_in_block,
    weight_at,
)

CURVED = 0.0
IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
IQ4_SHARES = (IQ4_LEVELS - IQ4_LEVELS[0]) / np.ptp(IQ4_LEVELS)  # of a block's range
_BOUNDS = (IQ4_LEVELS[1:] + IQ4_LEVELS[:-1]) / 2
_PLACES = np.arange(16, dtype=np.float32)
# The levels that the trials send a sub-block's value of largest size to. Without weights, the first few serve.
IQ4_REACHES = np.array([-127, -121, -133, 113, 119, 107, -115, 125, -139, -124, -130, 116, 110, -109, 101], np.float32)


@helper
def _by_bounds(x: Lanes, results: Floats) -> Lanes:
    """`results[i]`, where IQ4's level i is the nearest to `x`."""
    found = splat(results[0])
    for at in range(15):
        found = where(x > _BOUNDS[at], results[at + 1], found)
    return found


@helper
def iq4_code(x: Lanes) -> Lanes:
    """The code, from 0 to 15, of the IQ4 level nearest to `x`."""
    return _by_bounds(x, _PLACES)


@helper
def nearest_level(x: Lanes, half: float) -> Lanes:
    """The level nearest to `x`: a whole number from -half to half - 1, or one of IQ4's."""
    if half == CURVED:
        return _by_bounds(x, IQ4_LEVELS)
    return nearest_code(x, -half, half - 1.0)


@helper
def best_step(tile: Floats, weights: Floats | None, length: int, half: float, reaches: Floats) -> Lanes:
    """Each trial sends the value of largest size to one of `reaches`, rounds, and fits the step by least squares."""
    low, high = extremes(tile, length)
    per_peak = reciprocal(where(high > -low, high, low))
    step, least = splat(0.0), splat(np.inf)
    for trial in range(len(reaches)):
        gain = per_peak * reaches[trial]
        # Where one weight counts a million times, sums about zero would lose the rest, so they are about the trial.
        near = splat(0.0) if weights is None else reciprocal(gain)
        squares = products = misses = splat(0.0)
        for element in range(length):
            x = load(tile, element * WIDTH)
            level = nearest_level(x * gain, half)
            if weights is not None:
                x = fma(level, -near, x)
                misses = fma(weight_at(weights, element) * x, x, misses)
            weighted = weight_at(weights, element) * level
            squares = fma(weighted, level, squares)
            products = fma(weighted, x, products)
        change = products * reciprocal(squares)
        error = misses - change * products
        step = where(error < least, near + change, step)
        least = minimum(error, least)
    return step


@helper
def error_at(tile: Floats, weights: Floats | None, length: int, half: float, step: Lanes) -> Lanes:
    """The weighted squared error of each sub-block, when it is rounded with `step`."""
    gain = reciprocal(step)
    error = splat(0.0)
    for element in range(length):
        x = load(tile, element * WIDTH)
        miss = fma(nearest_level(x * gain, half), -step, x)
        error = fma(weight_at(weights, element) * miss, miss, error)
    return error


@helper
def refitted(tile: Floats, weights: Floats | None, length: int, half: float, d: Lanes, scales: Lanes) -> Lanes:
    """Fit d again to the rounded scales, so that their rounding does not fall on the weights that matter most."""
    if weights is None:
        return d
    gain = reciprocal(d * scales)
    squares = products = splat(0.0)
    for element in range(length):
        x = load(tile, element * WIDTH)
        units = nearest_level(x * gain, half) * scales
        weighted = weight_at(weights, element) * units
        squares = fma(weighted, units, squares)
        products = fma(weighted, fma(units, -d, x), products)
    return nearest_f16(d + sum_in_block(products, length) * reciprocal(sum_in_block(squares, length)))


@helper
def two_levels(tile: Floats, weights: Floats | None, length: int, half: float, reaches: Floats) -> tuple[Lanes, Lanes]:
    """Search for a type where step = d * scale. Returns d, and a scale from -32 to 31 for each sub-block."""
    step = best_step(tile, weights, length, half, reaches)
    above, below = max_in_block(step, length), max_in_block(-step, length)
    d = round_up_to_f16(where(above > below, -above, below) * (1 / 32))
    first = floor(step * reciprocal(d))
    scales, least = splat(0.0), splat(np.inf)
    for trial in range(2):  # the scale rounded down, then up
        scale = nearest_code(first + trial, -32.0, 31.0)
        error = error_at(tile, weights, length, half, d * scale)
        scales = where(error < least, scale, scales)
        least = minimum(error, least)
    return refitted(tile, weights, length, half, d, scales), scales
