"""GPTQ's inner loop: round columns one after another, each making up for the errors of those before it."""

import numpy as np

from ...common.arrays import Floats, Indices
from .jit import dense, kernel
from .lanes import WIDTH, Lanes, fma, load, splat, store, where
from .marks import helper
from .tiles import nearest_code, reciprocal

GROUP = 16  # in every type, so many neighbouring weights have one range
_STRIP = 4 * WIDTH  # rows at a time, so that their sums stay in registers


def round_columns(
    values: Floats, order: Indices, upper: Floats, lows: Floats, spans: Floats, levels: Floats, is_even: bool
) -> Floats:
    """What the weights become. Each may become low + span * level, where `lows` and `spans` are [row, group].

    `upper[i, j]` is how much of the error of the i-th column in `order` the j-th takes.
    """
    padding = (0, 0), (0, -len(values) % _STRIP)
    lows, spans = (dense(np.pad(each.T, padding)) for each in (lows, spans))
    rounded = np.empty(values.shape, np.float32)
    strip, errors = np.zeros((2, len(order) * _STRIP), np.float32)
    _round_columns(dense(values), order, dense(upper.T), lows, spans, dense(levels), is_even, strip, errors, rounded)
    return rounded


@helper
def _nearest(target: Lanes, low: Lanes, span: Lanes, levels: Floats, is_even: bool) -> Lanes:
    place, top = (target - low) * reciprocal(span), len(levels) - 1.0  # the place is from 0 to 1
    level = splat(levels[0])
    if is_even:
        level = nearest_code(place * top, 0.0, top) / splat(top)
    else:
        for at in range(1, len(levels)):
            level = where(place + place > levels[at - 1] + levels[at], splat(levels[at]), level)
    return fma(span, level, low)


@kernel
def _round_columns(
    values: Floats,
    order: Indices,
    lower: Floats,
    lows: Floats,
    spans: Floats,
    levels: Floats,
    is_even: bool,
    strip: Floats,
    errors: Floats,
    rounded: Floats,
) -> None:
    for first in range(0, len(values), _STRIP):
        count = min(_STRIP, len(values) - first)
        for row in range(count):
            for step in range(len(order)):
                strip[step * _STRIP + row] = values[first + row, order[step]]
        for step in range(len(order)):
            a = b = c = d = splat(0.0)
            for earlier in range(step):
                share, at = lower[step, earlier], earlier * _STRIP
                a, b = fma(load(errors, at), share, a), fma(load(errors, at + WIDTH), share, b)
                c, d = fma(load(errors, at + 2 * WIDTH), share, c), fma(load(errors, at + 3 * WIDTH), share, d)
            group, carried = order[step] // GROUP, (a, b, c, d)
            for part in range(4):
                at, row = step * _STRIP + part * WIDTH, first + part * WIDTH
                own = load(strip, at)
                found = _nearest(own + carried[part], load(lows[group], row), load(spans[group], row), levels, is_even)
                store(strip, at, found)
                store(errors, at, own - found)
        for row in range(count):
            for step in range(len(order)):
                rounded[first + row, order[step]] = strip[step * _STRIP + row]
