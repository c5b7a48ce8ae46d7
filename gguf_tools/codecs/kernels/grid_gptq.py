"""GPTQ's inner loop for grid types: each eight columns make up for the errors of those before them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ...common.arrays import Floats, Indices
from .grids import SHIFT, SHIFT_OF_SUB_BLOCK, Grid, round_eight
from .jit import dense, kernel
from .lanes import WIDTH, fma, load, scratch, splat, store

_KERNELS: dict[str, Callable[..., None]] = {}


def steps_and_shifts(grid: Grid, rounded_to: Callable[[float | None], Floats]) -> tuple[Floats, Floats]:
    """For each eight weights, [row, eight]: the step of their levels, and a shift that their sub-block fixes.

    `rounded_to` gives what the weights decode to if all aim at one value, or with None at their own values.
    """
    has_shift = grid.extra >= SHIFT_OF_SUB_BLOCK
    steps: Floats = np.abs(rounded_to(0.0)[:, ::8])
    steps /= np.float32(SHIFT if has_shift else grid.book.levels[0])
    if grid.extra != SHIFT_OF_SUB_BLOCK:
        return steps, np.zeros_like(steps)
    firsts = rounded_to(None)[:, ::8]
    levels = np.rint(np.divide(firsts, steps, out=np.zeros_like(steps), where=steps > 0))
    return steps, np.asarray(firsts - steps * levels, np.float32)


def round_columns(
    grid: Grid, values: Floats, order: Indices, upper: Floats, steps: Floats, shifts: Floats, importance: Floats
) -> Floats:
    """What the weights become. `steps` and `shifts` are [row, eight]; the rest is as in `gptq.round_columns`."""
    name, eights = type(grid.book).__name__, order[::8] // 8
    if name not in _KERNELS:
        _KERNELS[name] = _kernel_for(grid._replace(sub_block=8), name)
    columns, steps, shifts = (_in_whole_lanes(each) for each in (values.T[order], steps.T[eights], shifts.T[eights]))
    found, errors = np.empty_like(columns), np.empty(len(columns) * WIDTH, np.float32)
    _KERNELS[name](columns, dense(upper), steps, shifts, dense(importance[order]), errors, found)
    return dense(found[np.argsort(order), : len(values)].T)


def _in_whole_lanes(array: Floats) -> Floats:
    padding = -array.shape[1] % WIDTH
    return dense(np.pad(array, ((0, 0), (0, padding))) if padding else array)


def _kernel_for(grid: Grid, name: str) -> Callable[..., None]:
    """The compiler turns a grid into code, so each grid has a kernel of its own."""

    def round_eights(
        values: Floats,
        factor: Floats,
        steps: Floats,
        shifts: Floats,
        importance: Floats,
        errors: Floats,
        rounded: Floats,
    ) -> None:
        tile, weights = scratch(), scratch()
        for row in range(0, values.shape[1], WIDTH):
            for first in range(0, len(values), 8):
                shift = load(shifts[first // 8], row)
                for place in range(0, 8, 4):
                    column, a = first + place, -shift
                    b = c = d = a
                    for earlier in range(first):
                        missed, shares = load(errors, earlier * WIDTH), factor[earlier]
                        a, b = fma(missed, shares[column], a), fma(missed, shares[column + 1], b)
                        c, d = fma(missed, shares[column + 2], c), fma(missed, shares[column + 3], d)
                    carried = a, b, c, d
                    for part in range(4):
                        store(tile, (place + part) * WIDTH, load(values[column + part], row) + carried[part])
                        store(weights, (place + part) * WIDTH, splat(importance[column + part]))
                round_eight(grid, tile, weights, load(steps[first // 8], row))
                for place in range(8):
                    found = load(tile, place * WIDTH) + shift
                    store(rounded[first + place], row, found)
                    store(errors, (first + place) * WIDTH, load(values[first + place], row) - found)

    round_eights.__qualname__ = f"round_eights_{name}"  # the cache goes by it
    return kernel(round_eights, partial(_kernel_for, grid, name))
