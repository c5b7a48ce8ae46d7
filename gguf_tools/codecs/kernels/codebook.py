"""The codewords of the grid types. A *word* names one by its elements' levels, as the digits of a number."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from ...common.arrays import Floats
from .lanes import WIDTH, Lanes, floor, fma, load, scratch, splat, store, where
from .marks import helper
from .nearest import find_least, find_nearest
from .tiles import weight_at

_TINY = 1e-30  # keeps every error a normal float


class Codebook(NamedTuple):
    """A grid. Each has a subclass, whose `digits` the compiler turns into code."""

    length: int  # of a codeword
    levels: Floats
    indices: NDArray[np.uint16]  # for each word, its codeword's number in ggml's grid

    def __reduce__(self) -> tuple[Callable[[str], "Codebook"], tuple[str]]:
        return codebook_of, (type(self).__name__,)  # its class has no name to import it by


def codebook_of(name: str) -> Codebook:
    """The codebook of a type, from the `gguf` package's grid."""
    quant = getattr(gguf.quants, name)
    quant.init_grid()
    levels, digits = np.unique(quant.grid, return_inverse=True)
    digits = digits.reshape(quant.grid_shape)
    length, base = digits.shape[1], len(levels)
    indices = np.zeros(base**length, np.uint16)
    indices[digits @ base ** np.arange(length)] = np.arange(len(digits))
    book: Codebook = type(name, (Codebook,), {"digits": digits})(length, levels.astype(np.float32), indices)
    return book


@helper
def nearest_word(
    book: Codebook, tile: Floats, weights: Floats, first: int, step: Lanes, shift: float
) -> tuple[Lanes, Lanes]:
    """The least weighted squared error of the group that begins at the element `first`, and the word that has it.

    A weight is step * (level + shift).
    """
    table = scratch()
    _fill_table(book, tile, weights, first, step, shift, table)
    find_nearest(book, table)
    return load(table, 0), load(table, WIDTH)


@helper
def least_error(book: Codebook, tile: Floats, weights: Floats, first: int, step: Lanes) -> Lanes:
    """The error that `nearest_word` would give with no shift."""
    table = scratch()
    _fill_table(book, tile, weights, first, step, 0.0, table)
    find_least(book, table)
    return load(table, 0)


@helper
def _fill_table(
    book: Codebook, tile: Floats, weights: Floats, first: int, step: Lanes, shift: float, table: Floats
) -> None:
    for place in range(book.length):
        x, weight = fma(-step, shift, load(tile, (first + place) * WIDTH)), weight_at(weights, first + place)
        for level in range(len(book.levels)):
            miss = fma(-step, book.levels[level], x)
            store(table, (place * len(book.levels) + level) * WIDTH, fma(weight * miss, miss, _TINY))


@helper
def next_level(book: Codebook, word: Lanes) -> tuple[Lanes, Lanes]:
    """The level of a word's first element, and the word of the rest."""
    base = len(book.levels)
    rest = floor((word + 0.5) * (1 / base))
    digit, level = fma(rest, -base, word), splat(book.levels[0])
    for at in range(1, base):
        level = where(digit > at - 0.5, book.levels[at], level)
    return level, rest


@helper
def index_of(book: Codebook, words: Floats, group: int, sub_block: int) -> int:
    """The number in ggml's grid of one group's codeword."""
    return int(book.indices[int(words[group * WIDTH + sub_block])])
