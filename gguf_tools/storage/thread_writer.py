"""Write the results of jobs while the next jobs run. Large files are written past the page cache.

Filling the cache takes ten times the CPU time of a direct write, and a giant file would push all else out of memory.
"""

import errno
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ..common.buffers import page_aligned
from .inputs import Original
from .ranges import PAGE, Piece, open_to_write, write_all

_SMALLEST_DIRECT_FILE = 512 << 20  # a smaller one stays in the cache, for whatever reads it next
_WRITES_AT_ONCE = 2


class ThreadWriter:
    """Takes pieces from any number of threads, until it is closed."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_WRITES_AT_ONCE)
        self._room = threading.Semaphore(_WRITES_AT_ONCE)
        # Linux writes to a file under one lock, and a thread that waits there spins. One that waits here sleeps.
        self._turns: dict[Path, threading.Lock] = {}

    def write(self, pieces: Sequence[tuple[Piece, Original | None]]) -> Future[None]:
        """Begin to write, as soon as there is room. The future raises OSError if a write fails."""
        self._room.acquire()
        try:
            return self._pool.submit(self._write_all, pieces)
        except RuntimeError:  # it is closed
            self._room.release()
            raise

    def close(self) -> None:
        """Wait for the writes that have begun; not for the jobs, which may be compiling or downloading."""
        self._pool.shutdown()

    def _write_all(self, pieces: Sequence[tuple[Piece, Original | None]]) -> None:
        try:
            for piece, original in pieces:
                self._write(piece, original)
        finally:
            self._room.release()

    def _write(self, piece: Piece, original: Original | None) -> None:
        path, offset, data = piece.path, piece.offset, memoryview(piece.data)
        with open_to_write(path) as file:
            status, turn = os.fstat(file.fileno()), self._turns.setdefault(path, threading.Lock())
            is_direct = hasattr(os, "O_DIRECT") and status.st_size >= _SMALLEST_DIRECT_FILE
            # A file server copies with no traffic. A file system on a disk, which has a major number, uses the cache.
            if original and not (is_direct and os.major(status.st_dev)):
                with turn:
                    if original.file.copy_into(file, offset, original.offset, len(data)):
                        return
            start, stop = -offset % PAGE, len(data) - (offset + len(data)) % PAGE
            if not (is_direct and start < stop and _write_directly(path, offset + start, data[start:stop])):
                start = stop = 0
            with turn:
                write_all(file, offset, data[:start])
                write_all(file, offset + stop, data[stop:])


def _write_directly(path: Path, offset: int, pages: memoryview) -> bool:
    """Write whole pages with O_DIRECT. False if the file system does not take that."""
    try:
        with open_to_write(path, os.O_DIRECT) as file:
            write_all(file, offset, page_aligned(pages))
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
        return False
    return True
