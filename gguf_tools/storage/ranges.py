"""Write ranges of files that exist, from many threads or many machines."""

import contextlib
import os
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import NamedTuple, Self

# A network file system may send a whole page for a change to a part of it, and so undo another machine's write to the
# rest. This is the largest page that Linux commonly has.
PAGE = 64 << 10


class Piece(NamedTuple):
    """Bytes, and where they belong."""

    path: Path
    offset: int
    data: bytes | memoryview


def open_to_write(path: Path, also: int = 0) -> FileIO:
    """It never makes the file. It cannot read either, since NFS would then read the pages around each write."""
    return FileIO(path, "w", opener=lambda name, flags: os.open(name, flags & ~(os.O_CREAT | os.O_TRUNC) | also))


def write_all(file: FileIO, offset: int, data: memoryview) -> None:
    """Raises OSError unless all of `data` is written."""
    file.seek(offset)
    while data:
        data = data[file.write(data) :]


class PageWriter:
    """Writes to files that other machines write too. It fills only whole pages, and flushes them as the block ends."""

    def __init__(self, page: int) -> None:
        self._page = page
        self._files: dict[Path, FileIO] = {}
        self._closing = contextlib.ExitStack()
        self._unwritten: dict[tuple[Path, int], bytes] = {}  # by where each ends

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._closing:
            if not failure:
                for file in self._files.values():
                    os.fsync(file.fileno())

    def write(self, piece: Piece) -> None:
        """Write the pages that a piece fills, by itself or with the one that ends where it begins."""
        path, offset, data = piece.path, piece.offset, memoryview(piece.data)
        if tail := self._unwritten.pop((path, offset), b""):
            rest_of_page = -offset % self._page
            self._write_pages(path, offset - len(tail), memoryview(tail + data[:rest_of_page]))
            offset, data = offset + rest_of_page, data[rest_of_page:]
        self._write_pages(path, offset, data)

    def unwritten(self) -> Iterator[Piece]:
        """What one machine must write for all: the parts of pages, and all of any file that this one cannot open."""
        return (Piece(path, end - len(data), data) for (path, end), data in self._unwritten.items())

    def _write_pages(self, path: Path, offset: int, data: memoryview) -> None:
        start = min(-offset % self._page, len(data))
        stop = start + (len(data) - start) // self._page * self._page
        if start < stop and (file := self._opened(path)):
            write_all(file, offset + start, data[start:stop])
        else:
            start = stop = 0
        for end, edge in ((offset + start, data[:start]), (offset + len(data), data[stop:])):
            if edge:
                self._unwritten[path, end] = bytes(edge)

    def _opened(self, path: Path) -> FileIO | None:
        if path not in self._files:
            try:
                self._files[path] = self._closing.enter_context(open_to_write(path))
            except OSError:  # such as on a worker that has joined since the probe
                return None
        return self._files[path]
