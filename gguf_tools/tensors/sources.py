"""Tensors as lazy sources of rows. Nothing is read until a job asks for a range."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..codecs.coding import decode
from ..common.arrays import Bytes, Floats
from ..container.types import F32, GgmlType
from ..storage.inputs import InMemory, Original, Storage, original_at

# Python's share of a job, for which it holds the GIL, falls with the job's size, and a thread's memory grows with it.
JOB_BYTES = 8 << 20
_TINY_MATRIX_BYTES = 4096

Position: TypeAlias = tuple[str, int]  # a file's name, and an offset in it


@dataclass(frozen=True)
class Packing:
    """How a source can be written with no rounding: as blocks of `type`, each matrix times its `scale`."""

    type: GgmlType
    scale: tuple[float, ...] | None = None
    input_scale: tuple[float, ...] | None = None
    a4: bool = True  # whether its matmul may use 4-bit activations


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """Rows run along the last axis, and are numbered through all the others.

    A subclass with a `packing` gives `blocks`; one without gives `floats`.
    """

    origin: str  # its name in the input, for messages
    shape: tuple[int, ...]
    stored_as: str  # its format in the input, for the report
    packing: Packing | None = None
    why_decoded: str | None = None  # set if it was stored quantized, and yet has no packing

    @property
    def row_length(self) -> int:
        """The values in a row."""
        return math.prod(self.shape[-1:])

    @property
    def rows(self) -> int:
        """The rows of all its matrices together."""
        return math.prod(self.shape[:-1])

    @property
    def matrix_rows(self) -> int:
        """The rows of one matrix; 1 for a vector."""
        return math.prod(self.shape[-2:-1])

    @property
    def matrices(self) -> int:
        """How many matrices it stacks, such as one for each expert."""
        return self.rows // self.matrix_rows

    @property
    def is_quantized(self) -> bool:
        """Whether the input stored it quantized, even if it can now only be decoded."""
        return self.packing.type.is_quantized if self.packing else self.why_decoded is not None

    @property
    def matrix_bytes(self) -> int:
        """About what one matrix takes in the input. One that is decoded counts as 16-bit."""
        return self.matrix_rows * (
            self.packing.type.bytes_for(self.row_length) if self.packing else 2 * self.row_length
        )

    def position(self, row: int) -> Position | None:
        """Where most of a row is stored; None if that is not known. It decides only the order of jobs.

        Rows that can only be read together, as those of a transposed matrix, have the same position.
        """
        return None

    def blocks(self, start: int, stop: int) -> Bytes:
        """Rows as blocks of the packing's type, with its scale left out."""
        raise NotImplementedError

    def floats(self, start: int, stop: int) -> Floats:
        """The true values of rows, in an array that the caller owns."""
        assert self.packing
        values = decode(self.packing.type, self.blocks(start, stop))
        return values if self.packing.scale is None else self.times(values, self.packing.scale, start)

    def original(self, row: int) -> Original | None:
        """Where a file on disk has its blocks from this row on, exactly as `blocks` gives them."""
        return None

    def times(self, values: Floats, scale: tuple[float, ...], start: int) -> Floats:
        """Multiply rows from `start` on, in place, by the scale of the matrix that each is in."""
        matrix_of_row = np.arange(start, start + len(values)) // self.matrix_rows
        values *= np.array(scale, np.float32)[matrix_of_row, None]
        return values


@dataclass(frozen=True, kw_only=True, eq=False)
class Stored(Source):
    """Rows that are stored as ggml lays them out."""

    packing: Packing
    storage: Storage
    offset: int

    def blocks(self, start: int, stop: int) -> Bytes:
        """Read rows from the storage."""
        size = self.packing.type.bytes_for(self.row_length)
        return self.storage.read(self.offset + start * size, (stop - start) * size).reshape(stop - start, size)

    def position(self, row: int) -> Position | None:
        """Where the row is stored."""
        return self.storage.name, self.offset + row * self.packing.type.bytes_for(self.row_length)

    def original(self, row: int) -> Original | None:
        """Where the row is, if the storage is a file on disk."""
        return original_at(self.storage, self.offset + row * self.packing.type.bytes_for(self.row_length))


def constant(origin: str, values: ArrayLike) -> Source:
    """An F32 source of values that are computed, not read."""
    array = np.asarray(values, np.float32)
    storage = InMemory(array.tobytes())
    return Stored(origin=origin, shape=array.shape, stored_as=F32.name, packing=Packing(F32), storage=storage, offset=0)


def row_spans(source: Source, held_as: GgmlType, *, by_matrix: bool = False) -> Iterator[tuple[int, int]]:
    """Cut a source into the (start, stop) rows of jobs, each of about `JOB_BYTES` in the type `held_as`.

    With `by_matrix`, no job crosses from one matrix into the next, however small they are.
    """
    if not source.rows * source.row_length:
        return
    row_bytes = held_as.bytes_for(source.row_length)
    job_bytes = JOB_BYTES * 3 // 4 if held_as.is_quantized else JOB_BYTES  # repacking holds them twice
    step = max(job_bytes // row_bytes, 1)
    # Within one expert, so that a job reads one stored tensor; but tiny matrices, as of convolutions, go together.
    is_tiny = source.matrix_rows * row_bytes < _TINY_MATRIX_BYTES
    span = source.rows if is_tiny and not by_matrix else source.matrix_rows
    for first in range(0, source.rows, span):
        for start in range(first, first + span, step):
            yield start, min(start + step, first + span)
