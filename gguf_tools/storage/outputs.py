"""Write a file so that the target is only ever replaced by a complete one."""

import contextlib
import logging
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from io import BufferedWriter, FileIO
from pathlib import Path

from ..common.errors import Error

_log = logging.getLogger(__name__)

_FLUSH_EVERY = 32 << 20
_MAX_UNFLUSHED = 256 << 20
_MAGIC_BYTES = 4


def fill_template(output: Path, type_name: str) -> Path:
    """Put the file's type in its name, with the placeholders that llama.cpp's converter takes."""
    name = output.name
    for field in ("{ftype}", "{outtype}", "{}"):
        name = name.replace(field, type_name.lower()).replace(field.upper(), type_name.upper())
    return output.parent / name


def names_folder(output: str | os.PathLike[str]) -> bool:
    """Whether `output` is a folder, or ends with a slash as one would."""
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


def write_text(target: Path, text: str) -> None:
    """Write a small UTF-8 file, replacing the target only once it is complete. Raises Error if that fails."""
    with _explained(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target)
        temporary, file = _create_locked(target)
        try:
            with BufferedWriter(file) as stream:
                stream.write(text.encode(errors="backslashreplace"))
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


class _Flusher:
    """Flushes behind the writes, so that the disk works while the cores do."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(1)
        self._running: Future[None] | None = None
        self._files: set[FileIO] = set()
        self._bytes = 0

    def wrote(self, file: FileIO, size: int) -> None:
        """Count a write, and start a flush if enough is waiting."""
        self._files.add(file)
        self._bytes += size
        is_idle = not self._running or self._running.done()
        if self._bytes >= (_FLUSH_EVERY if is_idle else _MAX_UNFLUSHED):
            self.start()

    def start(self) -> Future[None]:
        """Wait for the running flush, then start one for all that was written since."""
        if self._running:
            self._running.result()  # the system reports a failed write only once
        self._running = self.pool.submit(_flush, self._files)
        self._files, self._bytes = set(), 0
        return self._running


def _flush(files: Iterable[FileIO]) -> None:
    for file in files:
        os.fsync(file.fileno())


@dataclass
class Output:
    """A temporary file beside its target, already of its full size."""

    final: Path
    temporary: Path
    file: FileIO
    flusher: _Flusher
    magic: bytes = b""  # the start of the header, held back until the rest is on disk

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        """Write all of `data` at `offset`. Only one thread may write."""
        rest = memoryview(data)
        self.file.seek(offset)
        while rest:
            rest = rest[self.file.write(rest) :]
        self.flusher.wrote(self.file, len(data))

    def write_header(self, header: bytes) -> None:
        """Write the start of the file. Its magic number comes last of all, so what a killed run leaves never loads."""
        self.magic = header[:_MAGIC_BYTES]
        self.write_at(_MAGIC_BYTES, memoryview(header)[_MAGIC_BYTES:])


@contextlib.contextmanager
def atomic_outputs(models: Sequence[Mapping[Path, int]]) -> Iterator[dict[Path, Output]]:
    """Open an Output for each path, and rename them all into place if the block ends with no exception.

    `models` gives, for each model, the size of each of its parts. No target is touched until all files are complete.
    Raises Error if the disk is too small or a write fails.
    """
    sizes = {path: size for parts in models for path, size in parts.items()}
    first = next(iter(sizes))
    flusher = _Flusher()
    with _explained(first), contextlib.ExitStack() as cleanup:
        cleanup.callback(flusher.pool.shutdown, wait=False)
        finals = {path: Path(os.path.realpath(path)) for path in sizes}
        for final in finals.values():
            final.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(final)
        _require_space(first, finals[first].parent, sum(sizes.values()))
        outputs = {}
        for path, final in finals.items():
            temporary, file = _create_locked(final)
            cleanup.callback(temporary.unlink, missing_ok=True)
            cleanup.enter_context(file).truncate(sizes[path])
            outputs[path] = Output(final, temporary, file, flusher)
        yield outputs
        flusher.start().result()
        for output in outputs.values():
            output.write_at(0, output.magic)
        flusher.start().result()
        for parts in models:
            _publish([outputs[path] for path in parts])


def _require_space(target: Path, folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise Error(
            f"Too little disk space for {target}: it needs {needed} bytes, and {free} are free. "
            "Free some space, or write to another disk."
        )


def _publish(parts: list[Output]) -> None:
    """A split model loads only with its first part, so the old one goes first and the new one comes last."""
    with _held(parts[0].final.parent):
        for output in parts:
            with contextlib.suppress(OSError):
                shutil.copymode(output.final, output.temporary)
            if sys.platform == "win32":  # Windows cannot rename an open file; elsewhere the lock must outlast this
                output.file.close()
        if len(parts) > 1:
            parts[0].final.unlink(missing_ok=True)
        for output in reversed(parts):
            output.temporary.replace(output.final)


@contextlib.contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"Cannot write {target}: {error.strerror or error}. Check the folder's free space and permissions; "
            "any earlier file of that name is intact."
        ) from error


def _prefix(final: Path) -> str:
    """A digest stands for the name, which may be too long to extend."""
    return f".gguf-{zlib.crc32(os.fsencode(final.name)):08x}-"


def _create_locked(final: Path) -> tuple[Path, FileIO]:
    while True:
        path = final.parent / f"{_prefix(final)}{secrets.token_hex(6)}.partial"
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


def _remove_abandoned(final: Path) -> None:
    """Delete what killed runs left. A running one holds a lock, or on Windows a handle that forbids deletion."""
    for path in final.parent.glob(f"{_prefix(final)}*.partial"):
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                path.unlink()
            else:
                with FileIO(path, "r+b") as file:
                    _lock(file)
                    path.unlink()
            _log.info("Removed %s, which an interrupted run left behind", path)


def _lock(file: FileIO) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def _held(folder: Path) -> Iterator[None]:
    """Keep other runs from renaming meanwhile, then make the renames durable; where the system allows either."""
    with contextlib.ExitStack() as stack:
        descriptor = None
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.fsync(descriptor)
