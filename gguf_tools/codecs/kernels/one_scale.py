"""The search for the types with one scale for a long block: weight = d * level, for levels from -1 to `top`.

The lanes hold 16 neighbouring weights here, so these encoders have a `sub_block` of 1.
"""

import numpy as np

from ...common.arrays import Floats
from .lanes import WIDTH, Lanes, fma, load, maximum, splat, sqrt, where
from .marks import helper
from .tiles import is_searchable, max_in_block, nearest_code, nearest_f16, reciprocal, sum_in_block, weight_at

_FITS = 3


@helper
def best_scale(values: Floats, start: int, count: int, weights: Floats | None, top: float) -> Lanes:
    """The d of the `count` values at `start`, in every lane. If they are ternary, it is their own.

    It is infinite if one of them is not finite.
    """
    peak = mass = squares = plain_squares = splat(0.0)
    for part in range(count // WIDTH):
        x, weight = load(values, start + part * WIDTH), weight_at(weights, part)
        peak, mass, squares = maximum(abs(x), peak), mass + weight, fma(weight * x, x, squares)
        plain_squares = fma(x, x, plain_squares)
    if not is_searchable(plain_squares):
        return splat(np.inf)
    peak = max_in_block(peak, 16)
    typical = sqrt(sum_in_block(squares, 16) * reciprocal(sum_in_block(mass, 16)))

    best, most = splat(0.0), splat(0.0)
    for trial in range(2 if top == 1 else 3):  # with a level of 2, a negative d turns the long end round
        d = peak if trial == 0 else typical * (1.2 if top == 1 else 1.0 if trial == 1 else -1.0)
        explained = splat(0.0)
        for _ in range(_FITS):
            gain, squares, products = reciprocal(d), splat(0.0), splat(0.0)
            for part in range(count // WIDTH):
                x = load(values, start + part * WIDTH)
                level = nearest_code(x * gain, -1.0, top)
                weighted = weight_at(weights, part) * level
                squares, products = fma(weighted, level, squares), fma(weighted, x, products)
            products = sum_in_block(products, 16)
            d = products * reciprocal(sum_in_block(squares, 16))
            explained = d * products
        best, most = where(explained > most, d, best), maximum(explained, most)
    return nearest_f16(best)


@helper
def code_at(targets: Floats, index: int, gain: Lanes, top: float) -> Lanes:
    """The codes of 16 neighbouring weights, which are their levels plus 1."""
    return nearest_code(load(targets, index) * gain, -1.0, top) + 1.0
