"""A tensor as a checkpoint stores it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gguf_tools.codecs.coding import decode
from gguf_tools.codecs.minifloats import E8M0
from gguf_tools.common.arrays import Bytes, Floats
from gguf_tools.container.types import BY_NAME
from gguf_tools.storage.inputs import Original, StridedStorage, original_at
from gguf_tools.storage.range_cache import shared_reads
from gguf_tools.tensors.sources import Packing, Position, Source

# By safetensors' names. Floats that numpy lacks are read as their bits.
NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(code)
    for code, names in {
        "u1": "U8 BOOL F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        "i1": "I8",
        "u2": "U16 BF16 F16",
        "i2": "I16",
        "u4": "U32 F32",
        "i4": "I32",
        "u8": "U64 F64 C64",
        "i8": "I64",
    }.items()
    for name in names.split()
}
FLOATS = ("BF16", "F16", "F32", "F64")
EXPONENTS = ("U8", "F8_E8M0")  # how MX formats store their scales


def swap_last_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape with each of its matrices transposed. A vector's stays as it is."""
    return (*shape[:-2], *reversed(shape[-2:]))


@dataclass(frozen=True)
class RawTensor:
    """A stored tensor, read on demand. Rows run along the last axis, and are numbered through all the others."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    storage: StridedStorage
    offset: int
    is_transposed: bool = False  # the last two axes are stored the other way round

    @property
    def count(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        """The number of bytes."""
        return self.count * NUMPY_TYPES[self.dtype].itemsize

    @property
    def description(self) -> str:
        """The dtype and shape as stored, for messages: `BF16 [512, 256]`."""
        stored_shape = swap_last_axes(self.shape) if self.is_transposed else self.shape
        return f"{self.dtype} {list(stored_shape)}"

    def transposed(self) -> "RawTensor":
        """A view with the last two axes swapped."""
        shape = swap_last_axes(self.shape)
        return replace(self, shape=shape, is_transposed=len(shape) > 1 and not self.is_transposed)

    def reshaped(self, *shape: int) -> "RawTensor":
        """A view with another shape. A transposed view can only keep the shape that it has."""
        assert math.prod(shape) == self.count and (shape == self.shape or not self.is_transposed)
        return replace(self, shape=shape)

    def as_bytes(self) -> "RawTensor":
        """A view with one byte to a row, whatever the dtype."""
        return RawTensor(self.name, "U8", (self.size, 1), self.storage, self.offset)

    def position(self, row: int) -> Position:
        """Where a row begins; for a transposed one, where its matrix does, since all of that is read."""
        within = row % self.shape[-2] if self.is_transposed else 0
        elements = (row - within) * math.prod(self.shape[-1:])
        return self.storage.name, self.offset + elements * NUMPY_TYPES[self.dtype].itemsize

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        """Read rows `start` to `stop` as a matrix, in the numpy type that `NUMPY_TYPES` gives."""
        dtype, length = NUMPY_TYPES[self.dtype], math.prod(self.shape[-1:])
        size = dtype.itemsize
        if not self.is_transposed:
            data = self.storage.read(self.offset + start * length * size, (stop - start) * length * size)
            return data.view(dtype).reshape(stop - start, length)

        # The rows are stored as columns, so gather them from each matrix that the range touches.
        height = self.shape[-2]
        out = np.empty((stop - start, length), dtype)
        for top in range(start - start % height, stop, height):
            first, last = max(start, top), min(stop, top + height)
            column = (first - top) * size
            offset = self.offset + top * length * size + column
            pieces = self.storage.read_strided(offset, (last - first) * size, height * size, length, column)
            columns = pieces.view(dtype)
            for at in range(0, length, 64):  # in strips, which stay in the CPU's cache
                out[first - start : last - start, at : at + 64] = columns[at : at + 64].T
        return out

    def float_rows(self, start: int, stop: int) -> Floats:
        """Read rows as float32. The bytes of `EXPONENTS` are read as powers of two."""
        if self.dtype in EXPONENTS:
            return E8M0.take(self.rows(start, stop))
        return decode(BY_NAME[self.dtype], self.rows(start, stop).view(np.uint8))

    def whole(self) -> NDArray[Any]:
        """Read all of the tensor, in its own shape and undecoded. It is cached, since each job of a weight asks."""
        with shared_reads():
            return self.rows(0, math.prod(self.shape[:-1])).reshape(self.shape)

    def floats(self) -> Floats:
        """Read all of the tensor, in its own shape and as float32. It is cached, as by `whole`."""
        with shared_reads():
            return self.float_rows(0, math.prod(self.shape[:-1])).reshape(self.shape)

    def numbers(self) -> list[float]:
        """Read all of a small tensor, as a flat list."""
        is_plain = self.dtype == "F32" and not self.is_transposed
        values = self.storage.read(self.offset, self.size).view(np.float32) if is_plain else self.floats().reshape(-1)
        numbers: list[float] = values.tolist()
        return numbers

    def source(self, packing: Packing | None = None) -> Source:
        """The tensor as it is, for a dtype that is also a ggml type."""
        packing = packing or Packing(BY_NAME[self.dtype])
        return _RawSource(origin=self.name, shape=self.shape, stored_as=self.dtype, packing=packing, raw=self)


@dataclass(frozen=True, kw_only=True, eq=False)
class _RawSource(Source):
    raw: RawTensor

    def blocks(self, start: int, stop: int) -> Bytes:
        """The stored bytes of the rows."""
        return self.raw.rows(start, stop).view(np.uint8)

    def position(self, row: int) -> Position | None:
        """Where the row is stored."""
        return self.raw.position(row)

    def original(self, row: int) -> Original | None:
        """Where the row is, if it lies in one piece in a file on disk."""
        offset = self.raw.offset + row * self.row_length * NUMPY_TYPES[self.raw.dtype].itemsize
        return None if self.raw.is_transposed else original_at(self.raw.storage, offset)
