"""Read ranges of input files. Plain reads keep memory flat, and turn a file that shrinks into an error, not a crash."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from .arrays import Bytes
from .errors import Error


class Storage(Protocol):
    def read(self, offset: int, size: int) -> Bytes: ...


@dataclass(frozen=True)
class InputFile:
    """A file as it was when its header was read. It holds no handle, so it can be pickled and shared by threads."""

    path: Path
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> "InputFile":
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise Error(f"{path} is not a regular file. Give the path of a file.")
            with path.open("rb") as file:
                start = file.read(64)
        except OSError as error:
            raise Error(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
        if start.startswith(b"version https://git-lfs"):
            raise Error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
        return cls(path, status.st_size, status.st_mtime_ns)

    def read(self, offset: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        done = 0
        try:
            with self.path.open("rb", buffering=0) as file:
                file.seek(offset)
                while done < size and (count := file.readinto(data[done:].data)):
                    done += count
                status = os.fstat(file.fileno())
        except OSError as error:
            raise Error(f"Cannot read {self.path}: {error.strerror}. Check the file, then run again.") from error
        if done < size or (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise Error(f"{self.path} changed while it was being read. Run again once nothing is writing to it.")
        return data

    def require_size(self, expected: int) -> None:
        if self.size < expected:
            raise Error(
                f"{self.path} is truncated: it should hold {expected} bytes, but holds {self.size}. "
                "Download or copy it again."
            )


@dataclass(frozen=True)
class InMemory:
    data: bytes

    def read(self, offset: int, size: int) -> Bytes:
        # A copy, because numba compiles a second kernel for read-only arrays.
        return np.frombuffer(self.data, np.uint8, size, offset).copy()
