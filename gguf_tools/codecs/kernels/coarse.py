"""A coarse copy of a tile in 16-bit integers, in which a way of rounding is tried at a third of the cost.

Each value becomes a place from 0 to about 1,000 within its sub-block's range, which is far finer than any code. A trial
gives the sums from which least squares finds its best line, and the error of any line.
"""

from ...common.arrays import Floats
from .lanes import WIDTH, Lanes, fma, load, maximum, minimum, splat, store
from .marks import helper
from .pairs import add_products, as_floats, pair, plus, scaled, times, within
from .tiles import reciprocal

_WEIGHTS_AT = 16 * WIDTH  # after the places
_LARGEST = 32767.0


@helper
def reach_of(top: float) -> float:
    """The highest place. It is a multiple of the top code, so that values which lie on codes stay there."""
    return 1023.0 // top * top


@helper
def take_in(
    coarse: Floats, tile: Floats, weights: Floats | None, length: int, top: float, low: Lanes, unit: Lanes
) -> tuple[Lanes, Lanes]:
    """Fill `coarse` with the places (x - low) * unit. Returns the sums of the weights, and of the weighted places."""
    ones, shift = pair(1.0, 1.0), fma(-low, unit, 0.5)
    per_weight = splat(0.0)
    if weights is not None:
        heaviest = splat(0.0)
        for element in range(length):
            heaviest = maximum(load(weights, element * WIDTH), heaviest)
        per_weight = reciprocal(heaviest) * (_LARGEST // top - 1)  # a weight times a code must fit 16 bits
    mass = total = splat(0.0)
    for at in range(0, length // 2 * WIDTH, WIDTH):
        places = pair(fma(load(tile, 2 * at), unit, shift), fma(load(tile, 2 * at + WIDTH), unit, shift))
        store(coarse, at, places)
        weight = ones
        if weights is not None:
            weight = pair(
                fma(load(weights, 2 * at), per_weight, 1.0), fma(load(weights, 2 * at + WIDTH), per_weight, 1.0)
            )
            store(coarse, _WEIGHTS_AT + at, weight)
        mass, total = add_products(weight, ones, mass), add_products(weight, places, total)
    return as_floats(mass), as_floats(total)


@helper
def rounded_sums(
    coarse: Floats, weights: Floats | None, length: int, top: float, gain: Lanes, shift: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Round (place + shift) * gain down to a code. Returns the weighted sums of code, code * code and code * place."""
    gain = minimum(fma(gain, 65536.0, 0.5), _LARGEST)
    shift = minimum(maximum(shift + 0.5, -30000.0), 30000.0)
    gains, shifts, zeros, ones, tops = pair(gain, gain), pair(shift, shift), splat(0.0), pair(1.0, 1.0), pair(top, top)
    codes = squares = products = splat(0.0)
    for at in range(0, length // 2 * WIDTH, WIDTH):
        places = load(coarse, at)
        code = within(scaled(plus(places, shifts), gains), zeros, tops)
        if weights is None:
            weighted, codes = code, plus(codes, code)
        else:
            weighted = times(code, load(coarse, _WEIGHTS_AT + at))
            codes = add_products(weighted, ones, codes)
        squares, products = add_products(weighted, code, squares), add_products(weighted, places, products)
    if weights is None:
        codes = add_products(codes, ones, zeros)
    return as_floats(codes), as_floats(squares), as_floats(products)
