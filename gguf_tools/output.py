"""Write a file so that the target is only ever replaced by a complete one."""

import contextlib
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from io import FileIO
from pathlib import Path

from .container.header import MAGIC
from .errors import Error

_FLUSH_EVERY = 32 << 20
_MAX_UNFLUSHED = 256 << 20


def fill_template(output: Path, type_name: str) -> Path:
    """Put the file's type in its name, with the placeholders that llama.cpp's converter takes."""
    name = output.name
    for field in ("{ftype}", "{outtype}", "{}"):
        name = name.replace(field, type_name.lower()).replace(field.upper(), type_name.upper())
    return output.parent / name


def names_folder(output: str | os.PathLike[str]) -> bool:
    return os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(output)  # noqa: PTH112 - it never raises


def check_target(target: Path, inputs: Iterable[Path]) -> None:
    """Refuse a target that it would do harm to replace."""
    with _explained(target):
        if not target.exists():
            return
        if not target.is_file():
            raise Error(f"The output {target} is not a regular file. Name a file to write.")
        if any(path.exists() and target.samefile(path) for path in inputs):
            raise Error(f"The output {target} is also an input. Choose another output name.")


class Output:
    """Appends to a file, and flushes behind itself, so that the disk works while the cores do."""

    def __init__(self, file: FileIO) -> None:
        self.written = 0
        self._file = file
        self._flusher = ThreadPoolExecutor(1)
        self._flush: Future[None] | None = None
        self._flushed = 0

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        self.written += len(rest)
        while rest:
            rest = rest[self._file.write(rest) :]
        unflushed = self.written - self._flushed
        if unflushed >= _MAX_UNFLUSHED or (unflushed >= _FLUSH_EVERY and (not self._flush or self._flush.done())):
            self._start_flush()

    def finish(self) -> None:
        # The magic number comes last, so that what a killed run leaves behind never loads.
        self._file.seek(0)
        self._file.write(MAGIC)
        self._start_flush().result()

    def close(self) -> None:
        self._flusher.shutdown(wait=False)
        self._file.close()

    def _start_flush(self) -> Future[None]:
        if self._flush:
            self._flush.result()  # the system reports a failed write only once
        self._flushed = self.written
        self._flush = self._flusher.submit(os.fsync, self._file.fileno())
        return self._flush


@contextlib.contextmanager
def atomic_output(target: Path, header: bytes, size: int) -> Iterator[Output]:
    with _explained(target):
        final = Path(os.path.realpath(target))
        final.parent.mkdir(parents=True, exist_ok=True)
        # A digest stands for the name, which may be too long to extend.
        prefix = f".gguf-{zlib.crc32(os.fsencode(final.name)):08x}-"
        _remove_abandoned(final.parent, prefix)
        free = shutil.disk_usage(final.parent).free
        if free < size:
            raise Error(
                f"Too little disk space for {target}: it needs {size} bytes, and {free} are free. "
                "Free some space, or write to another disk."
            )
        temporary, file = _create_locked(final.parent, prefix)
        output = Output(file)
        try:
            output.write(bytes(len(MAGIC)))
            output.write(memoryview(header)[len(MAGIC) :])
            yield output
            if output.written != size:
                raise Error(f"Wrote {output.written} bytes of {target} where {size} were planned. Please report this.")
            output.finish()
            with contextlib.suppress(OSError):
                shutil.copymode(final, temporary)
            if sys.platform == "win32":  # Windows cannot rename an open file; elsewhere the lock must outlast this
                output.close()
            temporary.replace(final)
        finally:
            output.close()
            temporary.unlink(missing_ok=True)
        _flush_folder(final.parent)


@contextlib.contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"Cannot write {target}: {error.strerror or error}. Check the folder's free space and permissions; "
            "any earlier file of that name is intact."
        ) from error


def _create_locked(folder: Path, prefix: str) -> tuple[Path, FileIO]:
    while True:
        path = folder / f"{prefix}{secrets.token_hex(6)}.partial"
        file = FileIO(path, "xb")
        try:
            _lock(file)
        except BlockingIOError:  # another run took it for abandoned before we had the lock
            file.close()
            continue
        except OSError:  # this file system has no locks
            pass
        if path.exists():
            return path, file
        file.close()


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Delete what killed runs left. A running one holds a lock, or on Windows a handle that forbids deletion."""
    for path in folder.glob(f"{prefix}*.partial"):
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                path.unlink()
            else:
                with FileIO(path, "r+b") as file:
                    _lock(file)
                    path.unlink()


def _lock(file: FileIO) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _flush_folder(folder: Path) -> None:
    """Make the rename durable, where the system lets a folder be opened."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
