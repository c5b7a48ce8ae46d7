"""Keep intermediate results on disk."""

import contextlib
import tempfile
import threading
from pathlib import Path
from typing import IO, Self

import numpy as np

from ..common.arrays import Bytes
from ..common.errors import Error
from ..common.system_errors import cause_and_remedy


class Scratch:
    """Bytes that are appended, then read back. The file has no name, so a killed run leaves nothing.

    It is made in the folder `near`, or in the closest one above it that exists.
    """

    name = ""

    def __init__(self, near: Path) -> None:
        self.size = 0
        near = near.absolute()
        self._folder = next(folder for folder in (near, *near.parents) if folder.is_dir())
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # it would try a failed write again
                self._file.close()

    def append(self, data: Bytes) -> None:
        """Add bytes at the offset `size`. Raises Error if they cannot be written."""
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.seek(self.size)
            self.size += self._file.write(data.tobytes())
            self._file.flush()
        except OSError as error:
            raise Error(f"Cannot write in {self._folder}: {cause_and_remedy(error)}") from error

    def read(self, offset: int, size: int) -> Bytes:
        """`size` bytes from `offset` on, in a read-only array. Several threads may read at once."""
        assert self._file
        with self._lock:
            try:
                self._file.seek(offset)
                return np.frombuffer(self._file.read(size), np.uint8)
            except OSError as error:
                raise Error(f"Cannot read a scratch file in {self._folder}: {cause_and_remedy(error)}") from error
