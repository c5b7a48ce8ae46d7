"""Read ranges of input files. Plain reads keep memory flat, and turn a file that shrinks into an error, not a crash."""

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Protocol

import numpy as np

from ..common.arrays import Bytes
from ..common.buffers import reused
from ..common.errors import Error
from ..common.system_errors import cause_and_remedy

# Reading through a gap of this size costs about as much as one more system call.
_GAP_WORTH_A_CALL = 16 << 10
_SLAB_BYTES = 256 << 10


class Storage(Protocol):
    """Where a tensor's bytes lie."""

    def read(self, offset: int, size: int) -> Bytes:
        """`size` bytes from `offset` on, as a flat array."""
        ...


class StridedStorage(Storage, Protocol):
    """Storage that can also read the same columns of many rows."""

    def read_strided(self, offset: int, size: int, stride: int, count: int) -> Bytes:
        """`count` pieces of `size` bytes that begin `stride` bytes apart, one to a row."""
        ...


@dataclass(frozen=True)
class InputFile:
    """A file as it was when its header was read. It holds no handle, so it can be pickled and shared by threads."""

    path: Path
    size: int
    modified: int

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"path": self.path.absolute()}  # a worker has another working folder

    @classmethod
    def at(cls, path: Path) -> "InputFile":
        """Note a file's size and time. Raises Error if it is unreadable, not a regular file, or a Git LFS pointer."""
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise Error(f"{path} is not a regular file. Give the path of a file.")
            with path.open("rb") as file:
                start = file.read(64)
        except OSError as error:
            raise Error(f"Cannot read {path}: {cause_and_remedy(error)}") from error
        if start.startswith(b"version https://git-lfs"):
            raise Error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
        return cls(path, status.st_size, status.st_mtime_ns)

    def read(self, offset: int, size: int) -> Bytes:
        """`size` bytes from `offset` on. Raises Error if the file has changed or cannot be read."""
        data: Bytes = reused(size, np.uint8)
        with self._opened() as file:
            self._fill(file, offset, data)
        return data

    def read_strided(self, offset: int, size: int, stride: int, count: int) -> Bytes:
        """`count` pieces of `size` bytes that begin `stride` bytes apart, one to a row. Raises as `read` does."""
        pieces: Bytes = reused((count, size), np.uint8)
        with self._opened() as file:
            if stride - size > _GAP_WORTH_A_CALL:
                for index, piece in enumerate(pieces):
                    self._fill(file, offset + index * stride, piece)
                return pieces
            # The gaps are small, so read through them, a slab of rows at a time.
            slab_rows = max(_SLAB_BYTES // stride, 1)
            slab = np.empty((slab_rows, stride), np.uint8)
            for first in range(0, count, slab_rows):
                rows = min(slab_rows, count - first)
                length = (rows - 1) * stride + size  # the file may end with the last piece
                self._fill(file, offset + first * stride, slab.reshape(-1)[:length])
                pieces[first : first + rows] = slab[:rows, :size]
        return pieces

    @contextlib.contextmanager
    def _opened(self) -> Iterator[FileIO]:
        try:
            with FileIO(self.path) as file:
                yield file
                status = os.fstat(file.fileno())
        except OSError as error:
            raise Error(f"Cannot read {self.path}: {cause_and_remedy(error)}") from error
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise self._changed()

    def _fill(self, file: FileIO, offset: int, data: Bytes) -> None:
        file.seek(offset)
        rest = data.data
        while rest:
            count = file.readinto(rest)
            if not count:
                raise self._changed()
            rest = rest[count:]

    def _changed(self) -> Error:
        return Error(f"{self.path} changed while it was being read. Run again once nothing is writing to it.")

    def require_size(self, expected: int) -> None:
        """Raise Error if the file is shorter than its header says."""
        if self.size < expected:
            raise Error(
                f"{self.path} is truncated: it should hold {expected} bytes, but holds {self.size}. "
                "Download or copy it again."
            )


@dataclass(frozen=True)
class InMemory:
    """Storage for bytes that are already in memory."""

    data: bytes

    def read(self, offset: int, size: int) -> Bytes:
        """A copy of `size` bytes from `offset` on."""
        return np.frombuffer(self.data, np.uint8, size, offset).copy()

    def read_strided(self, offset: int, size: int, stride: int, count: int) -> Bytes:
        """A copy of `count` pieces of `size` bytes that begin `stride` bytes apart, one to a row."""
        return np.ndarray((count, size), np.uint8, self.data, offset, (stride, 1)).copy()
