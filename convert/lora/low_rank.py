"""Carry low-rank updates through the operations that a family applies to its weights, without multiplying them out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from gguf_tools.tensors import operations
from gguf_tools.tensors.lineage import origins_of
from gguf_tools.tensors.operations import apply, concatenate, scale_rows, stack, take, transpose
from gguf_tools.tensors.sources import Source, constant


@dataclass(frozen=True)
class Factors:
    """The update `strength * up @ down` of one matrix."""

    up: Source  # outputs by rank
    down: Source  # rank by inputs
    strength: float

    @property
    def rank(self) -> int:
        """The length of the axis that the product sums over."""
        return self.down.rows

    def rows(self, start: int, count: int) -> "Factors":
        """The update of some rows of the matrix."""
        if count == self.up.rows:
            return self
        return replace(self, up=take(self.up, -2, np.arange(start, start + count)))

    def transposed(self) -> "Factors":
        """The update of the transposed matrix."""
        return Factors(transpose(self.down), transpose(self.up), self.strength)


# An entry for each matrix of a tensor; None where the matrix is left as it is.
LowRank: TypeAlias = Sequence[Factors | None]


class NotLowRank(Exception):
    """An operation does not take a low-rank update to another one."""


def carried(source: Source, updates: Mapping[Source, LowRank]) -> LowRank:
    """What is added to a source, if `updates` are added to those that it is derived from. Raises `NotLowRank`."""
    if source in updates:
        return updates[source]
    if not any(origin in updates for origin in origins_of(source)):
        return [None] * source.matrices

    match source:
        case operations.Concatenated(parts=parts):
            return [_joined([(each, part.matrix_rows) for part in parts for each in carried(part, updates)])]
        case operations.Stacked(parts=parts):
            return [each for part in parts for each in carried(part, updates)]
        case operations.Reshaped(source=inner) if inner.row_length == source.row_length:
            return _regrouped(carried(inner, updates), inner.matrix_rows, source)
        case operations.TakenRows(source=inner, indices=rows):
            return [each and replace(each, up=take(each.up, -2, rows)) for each in carried(inner, updates)]
        case operations.TakenColumns(source=inner, indices=columns):
            return [each and replace(each, down=take(each.down, -1, columns)) for each in carried(inner, updates)]
        case operations.Transposed(source=inner):
            return [each and each.transposed() for each in carried(inner, updates)]
        case operations.ScaledRows(source=inner, factors=gains):
            by_matrix = zip(carried(inner, updates), gains.reshape(source.matrices, -1), strict=True)
            return [each and replace(each, up=scale_rows(each.up, own)) for each, own in by_matrix]
        case operations.Applied(source=inner, function=partial(func=np.multiply, args=(gain,))) if np.ndim(gain) == 0:
            return [each and replace(each, strength=each.strength * float(gain)) for each in carried(inner, updates)]
    raise NotLowRank


def _regrouped(update: LowRank, height: int, reshaped: Source) -> LowRank:
    """The update of matrices with `height` rows each, once those rows are grouped as in `reshaped`."""
    new_height = reshaped.matrix_rows
    if new_height == height:
        return update
    whole = _joined([(each, height) for each in update])
    return [whole and whole.rows(start, new_height) for start in range(0, reshaped.rows, new_height)]


def _joined(parts: Sequence[tuple[Factors | None, int]]) -> Factors | None:
    """The update of one matrix that has the rows of several. Each comes with its number of rows.

    Their ranks add up: every part gets its own columns of `up`, which are zero in the other parts' rows.
    """
    if len(parts) == 1:
        return parts[0][0]
    height = sum(rows for _, rows in parts)
    columns, downs, top = [], [], 0
    for factors, rows in parts:
        if factors:
            columns.append(transpose(_among_zeros(times(factors.up, factors.strength), top, height)))
            downs.append(factors.down)
        top += rows
    return Factors(transpose(concatenate(columns)), concatenate(downs), 1.0) if downs else None


def as_one_pair(update: LowRank, shape: tuple[int, ...]) -> tuple[list[Factors], int]:
    """Factors of one rank for every matrix of a tensor, and that rank. Zeros fill up what a matrix lacks."""
    rank = max(each.rank for each in update if each)
    nothing = Factors(_zeros(shape[-2], rank), _zeros(rank, shape[-1]), 1.0)
    return [_of_rank(each, rank) if each else nothing for each in update], rank


def stacked_like(shape: tuple[int, ...], matrices: list[Source]) -> Source:
    """The only matrix, or a stack of them if a tensor of this shape is one."""
    return stack(matrices) if len(shape) > 2 else matrices[0]


def times(source: Source, factor: float) -> Source:
    """The source multiplied by a number. It is left as it is stored if that is 1."""
    rounded = np.float32(factor)
    return source if rounded == 1 else apply(source, partial(np.multiply, rounded))


def _of_rank(factors: Factors, rank: int) -> Factors:
    if factors.rank == rank:
        return factors
    up = transpose(_among_zeros(transpose(factors.up), 0, rank))
    return Factors(up, _among_zeros(factors.down, 0, rank), factors.strength)


def _among_zeros(matrix: Source, top: int, height: int) -> Source:
    """A matrix of `height` rows that has this one from the row `top` on."""
    above, below = _zeros(top, matrix.row_length), _zeros(height - top - matrix.rows, matrix.row_length)
    return concatenate([part for part in (above, matrix, below) if part.rows])


def _zeros(rows: int, columns: int) -> Source:
    return constant("padding", np.zeros((rows, columns), np.float32))
