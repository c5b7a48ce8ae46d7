"""Rearrange sources. Each operation keeps a source packed where it can, and says why where it cannot."""

import math
import re
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..common.arrays import Bytes, Floats, Indices
from ..storage.held import shared_reads
from .sources import Packing, Position, Source

Rows = TypeVar("Rows", bound=NDArray[Any])

_MAX_ROWS_READ_PER_ROW = 4
_ROWS_READ_PER_ROW_WORTH_SHARING = 1.25
# The ".0." in the name of a first expert: the last number in it, so not the layer's.
_FIRST_EXPERT = re.compile(r"\.0\.(?!.*\.\d+\.)")


def _like(source: Source, **changes: Any) -> dict[str, Any]:
    """The fields of a source, for another that is derived from it."""
    fields = ("origin", "shape", "stored_as", "packing", "why_decoded")
    return {field: getattr(source, field) for field in fields} | changes


def decoded(source: Source, why: str, **changes: Any) -> dict[str, Any]:
    """The fields of a derived source that has no packing. Of several reasons for that, the first is kept."""
    why_decoded = None
    if source.is_quantized:
        why_decoded = source.why_decoded or why
    return _like(source, packing=None, why_decoded=why_decoded, **changes)


@dataclass(frozen=True, kw_only=True, eq=False)
class TakenRows(Source):
    """What `take` gives along the rows."""

    source: Source
    indices: Indices

    def blocks(self, start: int, stop: int) -> Bytes:
        """Rows as blocks of the packing's type."""
        return self._gather(self.source.blocks, start, stop)

    def floats(self, start: int, stop: int) -> Floats:
        """The true values of rows."""
        return self._gather(self.source.floats, start, stop)

    def _gather(self, read: Callable[[int, int], Rows], start: int, stop: int) -> Rows:
        matrix, row = np.divmod(np.arange(start, stop), self.matrix_rows)
        wanted = matrix * self.source.matrix_rows + self.indices[row]
        first, last = int(wanted.min()), int(wanted.max()) + 1
        if last - first <= _ROWS_READ_PER_ROW_WORTH_SHARING * len(wanted):
            return read(first, last)[wanted - first]  # type: ignore[no-any-return]
        if last - first <= _MAX_ROWS_READ_PER_ROW * len(wanted):
            with shared_reads():  # the rows between are another job's, as where gate and up are interleaved
                return read(first, last)[wanted - first]  # type: ignore[no-any-return]
        middle = (start + stop) // 2  # far-flung rows: read less at a time
        with shared_reads():
            halves = [self._gather(read, start, middle), self._gather(read, middle, stop)]
        return np.concatenate(halves)  # type: ignore[return-value]

    def position(self, row: int) -> Position | None:
        """Where the row is stored."""
        matrix, within = divmod(row, self.matrix_rows)
        return self.source.position(matrix * self.source.matrix_rows + int(self.indices[within]))


@dataclass(frozen=True, kw_only=True, eq=False)
class TakenColumns(Source):
    """What `take` gives along the columns."""

    source: Source
    indices: Indices

    def blocks(self, start: int, stop: int) -> Bytes:
        """Rows as blocks of the packing's type."""
        assert self.packing
        kind = self.packing.type
        with self._sharing():
            table = self.source.blocks(start, stop).reshape(stop - start, -1, kind.size)
        wanted_blocks = self.indices[:: kind.block] // kind.block
        return table.take(wanted_blocks, axis=1).reshape(stop - start, -1)

    def floats(self, start: int, stop: int) -> Floats:
        """The true values of rows."""
        with self._sharing():
            return self.source.floats(start, stop).take(self.indices, axis=1)

    def _sharing(self) -> AbstractContextManager[None]:
        """Columns that are left out are likely another tensor's."""
        return shared_reads() if self.row_length < self.source.row_length else nullcontext()

    def position(self, row: int) -> Position | None:
        """Where the row is stored."""
        return self.source.position(row)


def take(source: Source, axis: int, indices: Indices) -> Source:
    """Gather the rows of each matrix (axis -2), or the elements of each row (axis -1).

    The result stays packed unless the columns break up its blocks.
    """
    if axis == -2:
        shape = (*source.shape[:-2], len(indices), source.row_length)
        return TakenRows(source=source, indices=indices, **_like(source, shape=shape))
    shape = (*source.shape[:-1], len(indices))
    if source.packing and _are_whole_blocks(indices, source.packing.type.block):
        return TakenColumns(source=source, indices=indices, **_like(source, shape=shape))
    return TakenColumns(source=source, indices=indices, **decoded(source, "its columns are reordered", shape=shape))


def _are_whole_blocks(indices: Indices, block: int) -> bool:
    """Whether the indices move only whole blocks, each in its own order."""
    block_starts = indices[::block] // block * block
    whole_blocks = block_starts[:, None] + np.arange(block)
    return np.array_equal(indices, whole_blocks.reshape(-1))


@dataclass(frozen=True, kw_only=True, eq=False)
class Stacked(Source):
    """What `stack` gives."""

    parts: tuple[Source, ...]

    def blocks(self, start: int, stop: int) -> Bytes:
        """Rows as blocks of the packing's type."""
        return _joined([part.blocks(first, last) for part, first, last in self._spans(start, stop)])

    def floats(self, start: int, stop: int) -> Floats:
        """The true values of rows."""
        return _joined([part.floats(first, last) for part, first, last in self._spans(start, stop)])

    def _spans(self, start: int, stop: int) -> list[tuple[Source, int, int]]:
        """Each part that these rows touch, with the range of its own rows."""
        rows = self.parts[0].rows
        touched = range(start // rows, (stop - 1) // rows + 1)
        return [(self.parts[i], max(start - i * rows, 0), min(stop - i * rows, rows)) for i in touched]

    def position(self, row: int) -> Position | None:
        """Where the row is stored."""
        part, first, _ = self._spans(row, row + 1)[0]
        return part.position(first)


def _joined(pieces: list[Rows]) -> Rows:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)  # type: ignore[return-value]


def stack(parts: Sequence[Source]) -> Source:
    """Stack matrices of one shape along a new first axis. The result stays packed if all have one type."""
    packings = [part.packing for part in parts if part.packing]
    formats = sorted({part.stored_as for part in parts})
    packing = why = None
    if len(packings) == len(parts) and len({each.type for each in packings}) == 1:
        packing = _stacked_packing(packings)
    elif any(part.is_quantized for part in parts):
        reasons = (part.why_decoded for part in parts if part.why_decoded)
        why = next(reasons, f"its experts differ in format ({', '.join(formats)})")
    shape = (len(parts), *parts[0].shape)
    origin = _FIRST_EXPERT.sub(".*.", parts[0].origin)
    return Stacked(
        origin=origin, shape=shape, stored_as="+".join(formats), packing=packing, why_decoded=why, parts=tuple(parts)
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Concatenated(Stacked):
    """What `concatenate` gives."""

    def _spans(self, start: int, stop: int) -> list[tuple[Source, int, int]]:
        spans = []
        top = 0
        for part in self.parts:
            first, last = max(start - top, 0), min(stop - top, part.rows)
            if first < last:
                spans.append((part, first, last))
            top += part.rows
        return spans


def concatenate(parts: Sequence[Source]) -> Source:
    """One matrix of the rows of several. The result stays packed if all have one type and the same scales."""
    first = parts[0]
    shape = (sum(part.rows for part in parts), first.row_length)
    if all(part.packing == first.packing for part in parts):
        return Concatenated(parts=tuple(parts), **_like(first, shape=shape))
    quantized = next((part for part in parts if part.is_quantized), first)
    return Concatenated(parts=tuple(parts), **decoded(quantized, "its parts differ in format or scale", shape=shape))


@dataclass(frozen=True, kw_only=True, eq=False)
class _ConcatenatedEach(Stacked):
    def _spans(self, start: int, stop: int) -> list[tuple[Source, int, int]]:
        spans = []
        for matrix in range(start // self.matrix_rows, (stop - 1) // self.matrix_rows + 1):
            top = matrix * self.matrix_rows
            for part in self.parts:
                first, last = max(start - top, 0), min(stop - top, part.matrix_rows)
                if first < last:
                    spans.append((part, matrix * part.matrix_rows + first, matrix * part.matrix_rows + last))
                top += part.matrix_rows
        return spans


def concatenate_each(parts: Sequence[Source]) -> Source:
    """Like `concatenate`, for stacks: each matrix of the result has the rows of that matrix of every part."""
    shape = (*parts[0].shape[:-2], sum(part.matrix_rows for part in parts), parts[0].row_length)
    return _ConcatenatedEach(parts=tuple(parts), **_like(concatenate(parts), shape=shape))


def _stacked_packing(packings: list[Packing]) -> Packing:
    """A matrix with no scale gets 1. Input scales cannot be made up, so they are kept only if every part has one."""
    scales: list[float] = []
    input_scales: list[float] = []
    for packing in packings:
        scales += packing.scale or (1.0,)
        input_scales += packing.input_scale or ()
    return Packing(
        packings[0].type,
        scale=tuple(scales) if any(each.scale for each in packings) else None,
        input_scale=tuple(input_scales) if all(each.input_scale for each in packings) else None,
        a4=all(each.a4 for each in packings),
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Reshaped(Source):
    """What `reshape` gives."""

    source: Source

    def blocks(self, start: int, stop: int) -> Bytes:
        """Rows as blocks of the packing's type."""
        return self.source.blocks(start, stop)

    def floats(self, start: int, stop: int) -> Floats:
        """The true values of rows."""
        first_value, end_value = start * self.row_length, stop * self.row_length
        # Read the source's rows that hold those values, and trim both ends.
        source_length = self.source.row_length
        first_row, skipped = divmod(first_value, source_length)
        end_row = (end_value + source_length - 1) // source_length
        values = self.source.floats(first_row, end_row).reshape(-1)
        return values[skipped : skipped + end_value - first_value].reshape(-1, self.row_length)

    def position(self, row: int) -> Position | None:
        """Where the row is stored."""
        return self.source.position(row * self.row_length // self.source.row_length)


def reshape(source: Source, shape: tuple[int, ...]) -> Source:
    """Give the same values another shape. It stays packed if its rows, and any matrices with scales, stay whole."""
    assert math.prod(shape) == math.prod(source.shape)
    has_scales = source.packing and source.packing.scale
    changes_rows = shape[-1] != source.row_length
    changes_matrices = shape[:-2] != source.shape[:-2]
    if changes_rows or (has_scales and changes_matrices):
        return Reshaped(source=source, **decoded(source, "it is reshaped", shape=shape))
    return Reshaped(source=source, **_like(source, shape=shape))


@dataclass(frozen=True, kw_only=True, eq=False)
class Transposed(Source):
    """What `transpose` gives."""

    source: Source

    def floats(self, start: int, stop: int) -> Floats:
        """The true values of rows."""
        height, length = self.matrix_rows, self.row_length
        first, last = start // height, (stop - 1) // height + 1
        with shared_reads():
            matrices = self.source.floats(first * length, last * length).reshape(-1, length, height)
        rows = matrices.swapaxes(1, 2).reshape(-1, length)
        return rows[start - first * height : stop - first * height]

    def position(self, row: int) -> Position | None:
        """Where the row's matrix begins."""
        return self.source.position(row // self.matrix_rows * self.row_length)


def transpose(source: Source) -> Source:
    """Swap the last two axes. A job reads whole matrices, so they must be small."""
    shape = (*source.shape[:-2], *reversed(source.shape[-2:]))
    return Transposed(source=source, **decoded(source, "it is transposed", shape=shape))


@dataclass(frozen=True, kw_only=True, eq=False)
class Applied(Source):
    """What `apply` gives."""

    source: Source
    function: Callable[[Floats], Floats]

    def floats(self, start: int, stop: int) -> Floats:
        """The true values of rows."""
        return self.function(self.source.floats(start, stop))

    def position(self, row: int) -> Position | None:
        """Where the row is stored."""
        return self.source.position(row)


def apply(source: Source, function: Callable[[Floats], Floats]) -> Source:
    """Map each value. Jobs are pickled, so `function` cannot be a lambda."""
    return Applied(source=source, function=function, **decoded(source, "its values are changed"))


@dataclass(frozen=True, kw_only=True, eq=False)
class _Combined(Source):
    sources: tuple[Source, ...]
    function: Callable[..., Floats]

    def floats(self, start: int, stop: int) -> Floats:
        return self.function(*(source.floats(start, stop) for source in self.sources))

    def position(self, row: int) -> Position | None:
        """Where the row is stored."""
        return self.sources[0].position(row)


def combine(function: Callable[..., Floats], *sources: Source) -> Source:
    """Map the values that sources of one shape have at each place to one. `function` cannot be a lambda."""
    return _Combined(sources=sources, function=function, **decoded(sources[0], "its values are changed"))


@dataclass(frozen=True, kw_only=True, eq=False)
class _Rescaled(Source):
    source: Source

    def blocks(self, start: int, stop: int) -> Bytes:
        return self.source.blocks(start, stop)

    def position(self, row: int) -> Position | None:
        """Where the row is stored."""
        return self.source.position(row)


def rescale(source: Source, factors: Floats) -> Source:
    """Multiply each matrix of a source that has a scale by its factor. Only the scale changes, not the blocks."""
    assert source.packing and source.packing.scale
    scale = np.array(source.packing.scale, np.float32) * factors
    packing = replace(source.packing, scale=tuple(scale.tolist()))
    return _Rescaled(source=source, **_like(source, packing=packing))


@dataclass(frozen=True, kw_only=True, eq=False)
class ScaledRows(Source):
    """What `scale_rows` gives."""

    source: Source
    factors: Floats

    def floats(self, start: int, stop: int) -> Floats:
        """The true values of rows."""
        return self.source.floats(start, stop) * self.factors[start:stop, None]

    def position(self, row: int) -> Position | None:
        """Where the row is stored."""
        return self.source.position(row)


def scale_rows(source: Source, factors: Floats) -> Source:
    """Multiply each row by its factor."""
    return ScaledRows(source=source, factors=factors, **decoded(source, "its rows are rescaled"))


def rows_from(source: Source, known: Container[Source]) -> tuple[Source | None, Indices | None]:
    """The first of `known` that a source was derived from, and the order that its columns were given.

    The order is None if they were left alone. A stack stands for its first part. Both are None if the source does not
    come from one of `known`, or was reshaped or transposed on the way, other than to cut one matrix into experts.
    """
    columns = None
    while source not in known:
        if isinstance(source, Stacked):
            source = source.parts[0]
        elif isinstance(source, TakenRows | TakenColumns | Applied | _Rescaled | ScaledRows):
            if isinstance(source, TakenColumns):
                columns = source.indices if columns is None else source.indices[columns]
            source = source.source
        elif (matrix := _cut_into_experts(source)) and matrix in known:
            source = matrix
        else:
            return None, None
    return source, columns


def _cut_into_experts(source: Source) -> Source | None:
    """The matrix that was cut into this stack, if one was. The stack may have been transposed since."""
    if isinstance(source, Transposed):
        source = source.source
    if isinstance(source, Reshaped) and len(source.shape) == 3 and source.source.shape[1:] == source.shape[2:]:
        return source.source
    return None
