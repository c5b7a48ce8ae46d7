"""The search for the grid types' scales: weight = d * (2 * scale + 1) * (level + shift) * sign.

The IQ2 and IQ3 types store signs and have no shift. The IQ1 types have no signs, and a shift of plus or minus 1/8.
"""

from typing import NamedTuple

import numpy as np

from ...common.arrays import Bytes, Floats
from .codebook import Codebook, least_error, nearest_word, next_level
from .lanes import WIDTH, Lanes, floor, fma, lane, load, minimum, scratch, splat, sqrt, store, where
from .marks import helper
from .tiles import (
    fill,
    max_in_block,
    nearest_code,
    nearest_f16,
    reciprocal,
    sum_in_block,
    weight_at,
)

# What each eight weights store beside their codewords.
ANY_SIGNS, EVEN_SIGNS, SHIFT_OF_SUB_BLOCK, SHIFT_OF_GROUP = range(4)
SHIFT = 0.125
# Where `search_scales` leaves its results, in the array that it is given.
EXTRAS_AT = 8 * WIDTH  # after the words: each eight's signs as bits, or 1 for a negative shift
_RESULTS = 12
_FEW_TRIALS = 4


class Grid(NamedTuple):
    """A grid type, and how hard its scales are searched for."""

    book: Codebook
    sub_block: int  # the weights that share a scale
    extra: int  # one of the four kinds above
    top_scale: float
    unit: float  # ggml multiplies d by this
    typical_level: float  # a sub-block's RMS over its best step, for normal weights
    fits: int  # times that a step is fitted to its nearest codewords, before d is chosen
    trials: int  # the scales around that step that are then tried


@helper
def store_nibbles(out: Bytes, at: int, scales: Lanes, first: int, count: int) -> None:
    """Store the scales of `count` lanes from `first` on, two to a byte."""
    for pair in range(count // 2):
        out[at + pair] = int(lane(scales, first + 2 * pair)) | int(lane(scales, first + 2 * pair + 1)) << 4


@helper
def _weigh(grid: Grid, tile: Floats, importance: Floats | None, weights: Floats) -> None:
    """At one bit a model diverges less if its large weights count for more, as in ggml, though the error grows."""
    squares = splat(0.0)
    for element in range(grid.sub_block):
        squares = fma(load(tile, element * WIDTH), load(tile, element * WIDTH), squares)
    per_mean = 256.0 / (sum_in_block(squares, grid.sub_block) + 1e-30)
    for element in range(grid.sub_block):
        x, weight = load(tile, element * WIDTH), weight_at(importance, element)
        if grid.extra >= SHIFT_OF_SUB_BLOCK:
            weight = weight * sqrt(fma(x * x, per_mean, 1.0))
        store(weights, element * WIDTH, weight)


@helper
def _first_step(grid: Grid, tile: Floats, weights: Floats) -> Lanes:
    mass = squares = splat(0.0)
    for element in range(grid.sub_block):
        x, weight = load(tile, element * WIDTH), weight_at(weights, element)
        mass, squares = mass + weight, fma(weight * x, x, squares)
    return sqrt(squares * reciprocal(mass)) * (1 / grid.typical_level)


@helper
def _weighted_squares(grid: Grid, tile: Floats, weights: Floats) -> Lanes:
    """Of each whole block."""
    squares = splat(0.0)
    for element in range(grid.sub_block):
        x = load(tile, element * WIDTH)
        squares = fma(weight_at(weights, element) * x, x, squares)
    return sum_in_block(squares, grid.sub_block)


@helper
def _take_signs(grid: Grid, tile: Floats, weights: Floats, step: Lanes, found: Floats) -> None:
    """Move the signs from the tile to `found`. If their number must be even, the cheapest one is stored wrongly."""
    for eight in range(grid.sub_block // 8):
        signs, parity, flipped, least = splat(0.0), splat(1.0), splat(0.0), splat(np.inf)
        for place in range(8):
            element = eight * 8 + place
            x = load(tile, element * WIDTH)
            store(tile, element * WIDTH, abs(x))
            signs, parity = where(x < 0.0, signs + (1 << place), signs), where(x < 0.0, -parity, parity)
            if grid.extra == EVEN_SIGNS:
                right, wrong = splat(np.inf), fma(step, grid.book.levels[0], abs(x))
                for level in range(len(grid.book.levels)):
                    right = minimum(right, abs(fma(step, -grid.book.levels[level], abs(x))))
                cost = weight_at(weights, element) * (wrong - right) * (wrong + right)
                flipped = where(cost < least, where(x < 0.0, splat(-(1 << place)), splat(1 << place)), flipped)
                least = minimum(cost, least)
        if grid.extra == EVEN_SIGNS:
            flipped = where(parity < 0.0, flipped, 0.0)
            for place in range(8):
                x = load(tile, (eight * 8 + place) * WIDTH)
                store(tile, (eight * 8 + place) * WIDTH, where(abs(abs(flipped) - (1 << place)) < 0.5, -x, x))
        store(found, EXTRAS_AT + eight * WIDTH, signs + flipped)


@helper
def _round(grid: Grid, tile: Floats, weights: Floats, step: Lanes, shift: float, found: Floats) -> Lanes:
    """Put the nearest words in `found`, and return their error. A group with a shift of its own tries both."""
    total = splat(0.0)
    for group in range(grid.sub_block // grid.book.length):
        least, best, is_negative = splat(np.inf), splat(0.0), splat(0.0)
        for side in range(2 if grid.extra == SHIFT_OF_GROUP and shift else 1):
            own = -shift if side else shift
            error, word = nearest_word(grid.book, tile, weights, group * grid.book.length, step, own)
            best, is_negative = (
                where(error < least, word, best),
                where(error < least, 1.0 if own < 0 else 0.0, is_negative),
            )
            least = minimum(error, least)
        total = total + least
        store(found, group * WIDTH, best)
        if grid.extra >= SHIFT_OF_SUB_BLOCK:
            store(found, EXTRAS_AT + group * WIDTH, is_negative)
    return total


@helper
def _fit_sums(grid: Grid, tile: Floats, weights: Floats, shift: float, found: Floats) -> tuple[Lanes, Lanes]:
    """The weighted sums of level * level and of level * x, whose ratio is the best step for the words in `found`."""
    squares = products = splat(0.0)
    for group in range(grid.sub_block // grid.book.length):
        word, own = load(found, group * WIDTH), splat(0.0)
        if grid.extra >= SHIFT_OF_SUB_BLOCK:
            own = where(load(found, EXTRAS_AT + group * WIDTH) > 0.0, splat(-shift), splat(shift))
        for element in range(group * grid.book.length, (group + 1) * grid.book.length):
            level, word = next_level(grid.book, word)
            weighted = weight_at(weights, element) * (level + own)
            squares, products = (
                fma(weighted, level + own, squares),
                fma(weighted, load(tile, element * WIDTH), products),
            )
    return squares, products


@helper
def _scales_of_least_error(grid: Grid, tile: Floats, weights: Floats, d: Lanes, first: Lanes) -> Lanes:
    """As `_best_scales`, with no words and no shift. With many trials it pays to find the words afterwards."""
    scales, least = first, splat(np.inf)
    for trial in range(grid.trials):
        step, error = d * fma(first + trial, 2.0, 1.0), splat(0.0)
        for element in range(0, grid.sub_block, grid.book.length):
            error = error + least_error(grid.book, tile, weights, element, step)
        scales, least = where(error < least, first + trial, scales), minimum(error, least)
    return scales


@helper
def _best_scales(
    grid: Grid, tile: Floats, weights: Floats, d: Lanes, first: Lanes, trials: int, found: Floats
) -> Lanes:
    """Try the scales from `first` up, each with both shifts if a sub-block has one. The best words go to `found`."""
    tried, sides = scratch(), 2 if grid.extra == SHIFT_OF_SUB_BLOCK else 1
    has_shift = grid.extra >= SHIFT_OF_SUB_BLOCK
    scales, least = first, splat(np.inf)
    for trial in range(trials * sides):
        scale, shift = first + trial // sides, (-SHIFT if trial % sides else SHIFT) if has_shift else 0.0
        error = _round(grid, tile, weights, d * fma(scale, 2.0, 1.0), shift, tried)
        is_better = error < least if trial else least > 0.0
        for at in range(0, _RESULTS * WIDTH if has_shift else EXTRAS_AT, WIDTH):
            store(found, at, where(is_better, load(tried, at), load(found, at)))
        scales, least = where(is_better, scale, scales), minimum(error, least)
    return scales


@helper
def search_scales(
    grid: Grid, values: Floats, targets: Floats, start: int, importance: Floats | None, found: Floats
) -> tuple[Lanes, Lanes]:
    """Encode the tile at `start`. Returns d as it is stored and each sub-block's scale, and fills `found`.

    If a value is not finite, neither is d, and `found` must not be read.
    """
    tile = scratch()
    has_signs = grid.extra < SHIFT_OF_SUB_BLOCK
    if not fill(tile, values, start, grid.sub_block):
        return splat(np.inf), splat(0.0)
    weights = scratch()
    _weigh(grid, tile, importance, weights)
    step = _first_step(grid, tile, weights)
    if has_signs:
        _take_signs(grid, tile, weights, step, found)
    for _ in range(grid.fits):
        _round(grid, tile, weights, step, 0.0, found)
        squares, products = _fit_sums(grid, tile, weights, 0.0, found)
        step = where(products > 0.0, products * reciprocal(squares), step)

    d = max_in_block(step, grid.sub_block) * (1 / (2 * grid.top_scale + 1))
    wanted = fma(step * reciprocal(d), 0.5, -0.5)
    first = nearest_code(floor(wanted + (1 - grid.trials / 2)), 0.0, grid.top_scale + 1 - grid.trials)
    trials = grid.trials
    if has_signs and trials > _FEW_TRIALS:
        first, trials = _scales_of_least_error(grid, tile, weights, d, first), 1
    scales = _best_scales(grid, tile, weights, d, first, trials, found)
    odd, (squares, products) = fma(scales, 2.0, 1.0), _fit_sums(grid, tile, weights, SHIFT, found)
    squares, products = sum_in_block(squares * odd * odd, grid.sub_block), sum_in_block(products * odd, grid.sub_block)
    fitted = products * reciprocal(squares)
    if has_signs:  # least squares would shrink the weights in every layer alike, by up to 14%, so their norm is kept
        fitted = sqrt(_weighted_squares(grid, tile, weights) * reciprocal(squares))
    stored = nearest_f16(where(products > 0.0, fitted, d) * (1 / grid.unit))

    if targets.ctypes.data != values.ctypes.data:
        fill(tile, targets, start, grid.sub_block)
        if has_signs:
            _take_signs(grid, tile, weights, stored * grid.unit * odd, found)
        _best_scales(grid, tile, weights, stored * grid.unit, scales, 1, found)
    return stored, scales


@helper
def extra_of(found: Floats, eight: int, sub_block: int) -> int:
    """The signs of eight weights as bits, or for IQ1 whether their shift is negative."""
    return int(found[EXTRAS_AT + eight * WIDTH + sub_block])


@helper
def round_eight(grid: Grid, tile: Floats, weights: Floats, step: Lanes) -> None:
    """Replace a tile's eight elements by the nearest that they can become. The grid's sub-block must be eight.

    A shift that belongs to a whole sub-block is for the caller to take off, and to add again.
    """
    found = scratch()
    has_signs = grid.extra < SHIFT_OF_SUB_BLOCK
    if has_signs:
        _take_signs(grid, tile, weights, step, found)
    _round(grid, tile, weights, step, SHIFT if grid.extra == SHIFT_OF_GROUP else 0.0, found)
    extra = load(found, EXTRAS_AT)
    shift = where(extra > 0.0, splat(-SHIFT), splat(SHIFT)) if grid.extra == SHIFT_OF_GROUP else splat(0.0)
    for group in range(8 // grid.book.length):
        word = load(found, group * WIDTH)
        for element in range(group * grid.book.length, (group + 1) * grid.book.length):
            level, word = next_level(grid.book, word)
            value = step * (level + shift)
            if has_signs:
                later_signs = floor(extra * 0.5)
                value, extra = where(extra > 2.0 * later_signs, -value, value), later_signs
            store(tile, element * WIDTH, value)
