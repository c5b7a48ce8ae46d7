"""Read ranges of input files. Plain reads keep memory flat, and turn a file that shrinks into an error, not a crash."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from ..common.arrays import Bytes
from ..common.buffers import reused
from ..common.errors import Error
from ..common.system_errors import cause_and_remedy, os_errors
from .range_cache import LARGEST_CACHED, LARGEST_CACHED_FROM_DISK, RANGE_CACHE, hints
from .states import FileState, changed_while_read


class Storage(Protocol):
    """Where a tensor's bytes lie."""

    @property
    def name(self) -> str:
        """What tells it from a model's other files."""
        ...

    def read(self, offset: int, size: int) -> Bytes:
        """`size` bytes from `offset` on, as a flat array."""
        ...


class StridedStorage(Storage, Protocol):
    """Storage that also gives the columns of a matrix."""

    def read_strided(self, offset: int, size: int, stride: int, count: int, column: int = 0) -> Bytes:
        """`count` pieces of `size` bytes that begin `stride` bytes apart, one to a row."""
        ...


def require_within(limit: int, path: Path, size: int) -> None:
    """Raise Error if a file that is to be read whole has more bytes than the limit."""
    if size > limit:
        raise Error(f"{path} is over the limit of {limit} bytes. Check that it is the right file.")


@dataclass(frozen=True)
class InputFile:
    """A file as it was when its header was read. It holds no handle, so it can be pickled and shared by threads."""

    path: Path
    size: int
    modified: int
    state: FileState | None = field(default=None, kw_only=True)
    is_on_this_machine: bool = field(default=True, kw_only=True, compare=False)
    is_remote: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """What tells it from a model's other files."""
        return self.path.name

    def __getstate__(self) -> dict[str, object]:
        # A worker has another working folder, and may have a copy of its own.
        return self.__dict__ | {"path": self.path.absolute(), "is_on_this_machine": False}

    @classmethod
    def at(cls, path: Path, limit: int | None = None) -> "InputFile":
        """Note a file's size and time.

        Raises Error if it is unreadable, not a regular file, a Git LFS pointer, or holds more bytes than any `limit`.
        """
        with os_errors("read", path):
            if not stat.S_ISREG(path.stat().st_mode):
                raise Error(f"{path} is not a regular file. Give the path of a file.")
            with path.open("rb") as file:
                start, status = file.read(64), os.fstat(file.fileno())
        if start.startswith(b"version https://git-lfs"):
            raise Error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
        if limit is not None:
            require_within(limit, path, status.st_size)
        return cls(path, status.st_size, status.st_mtime_ns, state=FileState.of(status))

    def read(self, offset: int, size: int) -> Bytes:
        """`size` bytes from `offset` on. Raises Error if the file has changed or cannot be read."""
        wanted, hinted = range(offset, offset + size), hints()
        around = self._worth_reading(wanted)
        whole = max(hinted.shared or 0, size)
        most = LARGEST_CACHED if self.is_remote else 0 if hinted.is_for_remote_only else LARGEST_CACHED_FROM_DISK
        is_shared = hinted.shared is not None and whole <= most
        if not size or not (is_shared or around != wanted or RANGE_CACHE.has_any(self, wanted.start, wanted.stop)):
            return self._read(offset, size)
        data: Bytes = reused(size, np.uint8)
        _copy_from(RANGE_CACHE.cover(self, wanted, around, whole, self._read), offset, data)
        return data

    def read_strided(self, offset: int, size: int, stride: int, count: int, column: int = 0) -> Bytes:
        """`count` pieces of `size` bytes that begin `stride` bytes apart, one to a row. Raises as `read` does.

        Each begins `column` bytes into a row of the stored matrix, which is cached for the jobs of its other columns.
        """
        rows: Bytes = reused((count, size), np.uint8)
        if not rows.size:
            return rows
        if count * stride > LARGEST_CACHED:
            self._read_columns(offset, stride, rows)
            return rows
        matrix = range(offset - column, min(offset - column + count * stride, self.size))
        if offset + (count - 1) * stride + size > matrix.stop:
            raise changed_while_read(self.path)
        pieces = RANGE_CACHE.cover(self, matrix, self._worth_reading(matrix), len(matrix), self._read)
        done = 0
        for start, data in pieces:
            first = min(max(-((offset - start) // stride), done), count)
            last = min((start + len(data) - size - offset) // stride + 1, count)
            for row in range(done, first):  # it straddles two pieces
                _copy_from(pieces, offset + row * stride, rows[row])
            if first < last:
                at = offset + first * stride - start
                rows[first:last] = np.ndarray((last - first, size), np.uint8, data.data, at, (stride, 1))
            done = max(first, last)
        for row in range(done, count):
            _copy_from(pieces, offset + row * stride, rows[row])
        return rows

    def copy_into(self, target: FileIO, target_offset: int, offset: int, size: int) -> bool:
        """Let the system copy bytes, which a file server does with no traffic. False if it did not copy them all.

        Raises Error if this file has changed.
        """
        if not hasattr(os, "copy_file_range"):
            return False
        with self._opened() as file:
            try:
                return os.copy_file_range(file.fileno(), target.fileno(), size, offset, target_offset) == size
            except OSError:  # such as between two file systems; a plain write will report any real fault
                return False

    def note_tensors(self, tensors: Iterable[tuple[str, int, int]]) -> None:
        """Learn the name, offset and size of each tensor, in their order. A file on disk has no use for them."""

    def _worth_reading(self, wanted: range) -> range:
        """The range with any neighbours that should come in the same read."""
        return wanted

    def _read(self, offset: int, size: int) -> Bytes:
        data: Bytes = reused(size, np.uint8)
        with self._opened() as file:
            self._fill(file, offset, data)
        return data

    def _read_columns(self, offset: int, stride: int, rows: Bytes) -> None:
        """Fill `rows` from a matrix that is too large to cache."""
        with self._opened() as file:
            for index, row in enumerate(rows):
                self._fill(file, offset + index * stride, row)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[FileIO]:
        try:  # not `os_errors`, which would add to each of very many small reads
            with FileIO(self.path) as file:
                yield file
                status = os.fstat(file.fileno())
        except OSError as error:
            raise Error(f"Cannot read {self.path}: {cause_and_remedy(error)}") from error
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise changed_while_read(self.path)
        if self.state and self.is_on_this_machine and self.state.is_rewritten_in(FileState.of(status)):
            raise changed_while_read(self.path)

    def _fill(self, file: FileIO, offset: int, data: Bytes) -> None:
        file.seek(offset)
        rest = data.data
        while rest:
            count = file.readinto(rest)
            if not count:
                raise changed_while_read(self.path)
            rest = rest[count:]

    def require_size(self, expected: int) -> None:
        """Raise Error if the file is shorter than its header says."""
        if self.size < expected:
            raise Error(
                f"{self.path} is truncated: it should hold {expected} bytes, but holds {self.size}. "
                "Download or copy it again."
            )


def _copy_from(pieces: list[tuple[int, Bytes]], offset: int, target: Bytes) -> None:
    """Fill `target` with the bytes from `offset` on, given the offset and bytes of each piece."""
    for start, data in pieces:
        first, last = max(start, offset), min(start + len(data), offset + len(target))
        if first < last:
            target[first - offset : last - offset] = data[first - start : last - start]


class Original(NamedTuple):
    """Where a file on disk has the very bytes that are to be written."""

    file: InputFile
    offset: int


def original_at(storage: Storage, offset: int) -> Original | None:
    """None if the storage is in memory, or on a server."""
    return Original(storage, offset) if type(storage) is InputFile else None


@dataclass(frozen=True)
class InMemory:
    """Storage for bytes that are already in memory."""

    data: bytes
    name: ClassVar[str] = ""

    def read(self, offset: int, size: int) -> Bytes:
        """A copy of `size` bytes from `offset` on."""
        return np.frombuffer(self.data, np.uint8, size, offset).copy()

    def read_strided(self, offset: int, size: int, stride: int, count: int, column: int = 0) -> Bytes:
        """A copy of `count` pieces of `size` bytes that begin `stride` bytes apart, one to a row."""
        return np.ndarray((count, size), np.uint8, self.data, offset, (stride, 1)).copy()
