"""Undo the operations that a family applies to its weights."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from gguf_tools.common.arrays import Floats, Indices
from gguf_tools.tensors import operations
from gguf_tools.tensors.operations import apply, concatenate_each, reshape, scale_rows, take, transpose
from gguf_tools.tensors.sources import Source


@dataclass(frozen=True, kw_only=True, eq=False)
class _Matrix(Source):
    """One part of a stack."""

    stack: Source
    index: int

    def floats(self, start: int, stop: int) -> Floats:
        first = self.index * self.rows
        return self.stack.floats(first + start, first + stop)


class Inverse:
    """Finds the values of the sources that others were made from. Nothing is read, and nothing is checked."""

    def __init__(self) -> None:
        self.values: dict[Source, Source] = {}  # of the sources that no operation made, as far as they are known
        self._taken: dict[tuple[Source, int], list[tuple[Indices, Source]]] = defaultdict(list)

    def learn(self, made: Source, values: Source) -> None:
        """Take in that `made` has these values. They may differ from it in shape, but not in number."""
        if values.shape != made.shape:
            values = reshape(values, made.shape)
        match made:
            case operations.TakenRows():
                self._learn_part(made.source, -2, made.indices, values)
            case operations.TakenColumns():
                self._learn_part(made.source, -1, made.indices, values)
            case operations.Stacked():
                self._learn_each(made, values)
            case operations.Reshaped():
                self.learn(made.source, values)
            case operations.Transposed():
                self.learn(made.source, transpose(values))
            case operations.ScaledRows():
                self.learn(made.source, scale_rows(values, np.reciprocal(made.factors)))
            case operations.Applied():
                self.learn(made.source, _before(made, values))
            case _:
                self.values.setdefault(made, values)

    def _learn_part(self, whole: Source, axis: int, indices: Indices, values: Source) -> None:
        """A source that was cut up is known once all its rows, or all its columns, have turned up."""
        parts = self._taken[whole, axis]
        parts.append((indices, values))
        found, order = np.unique(np.concatenate([each for each, _ in parts]), return_index=True)
        if len(found) == whole.shape[axis]:
            joined = _joined([each for _, each in parts], axis)
            is_in_order = np.array_equal(order, np.arange(joined.shape[axis]))
            self.learn(whole, joined if is_in_order else take(joined, axis, order))

    def _learn_each(self, made: operations.Stacked, values: Source) -> None:
        top = 0
        for index, part in enumerate(made.parts):
            if len(part.shape) < len(made.shape):
                fields = operations.decoded(values, "it is cut up", shape=part.shape)
                self.learn(part, _Matrix(stack=values, index=index, **fields))
            else:
                rows = part.rows // made.matrices
                self.learn(part, take(values, -2, np.arange(top, top + rows)))
                top += rows


def _joined(parts: list[Source], axis: int) -> Source:
    if len(parts) == 1:
        return parts[0]
    if axis == -2:
        return concatenate_each(parts)
    columns = concatenate_each([reshape(part, (*part.shape, 1)) for part in parts])
    return reshape(columns, columns.shape[:-1])


def _before(made: operations.Applied, values: Source) -> Source:
    """The functions that families apply are a gain with an offset, or minus the exponential, of decay rates."""
    with np.errstate(all="ignore"):
        at_zero, at_one = (made.function(np.full((1, made.row_length), x, np.float32)) for x in (0, 1))
    if np.allclose(at_zero, -1) and np.allclose(at_one, -np.e):
        return apply(values, _log_of_negative)
    return apply(values, partial(_without_gain, at_one - at_zero, at_zero))


def _log_of_negative(values: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return np.log(-values)


def _without_gain(gain: Floats, offset: Floats, values: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return (values - offset) / gain
