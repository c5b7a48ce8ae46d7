"""Put finished files in the place of older ones: all of them, or none."""

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..common.errors import Error
from ..common.system_errors import cause_and_remedy


def replace_all(temporaries: Mapping[Path, Path], obsolete: Sequence[Path]) -> None:
    """Rename each temporary file to the path that is its key, and remove the `obsolete` files.

    If a rename fails, the old files are put back and its exception is raised. Raises `Error` if they cannot be.
    """
    with contextlib.ExitStack() as stack:
        for folder in sorted({final.parent for final in temporaries}):
            stack.enter_context(_held(folder))
        for final, temporary in temporaries.items():
            with contextlib.suppress(OSError):
                shutil.copymode(final, temporary)
        if len(temporaries) == 1 and not obsolete:
            ((final, temporary),) = temporaries.items()
            temporary.replace(final)
        else:
            _swap(temporaries, obsolete)


def _swap(temporaries: Mapping[Path, Path], obsolete: Sequence[Path]) -> None:
    """A split model loads only with its first part, so the old one goes first and the new one comes last."""
    token = secrets.token_hex(6)
    old = [path for path in (*temporaries, *obsolete) if os.path.lexists(path)]
    set_aside = {path: path.with_name(f".gguf-{token}-{number:05}.old") for number, path in enumerate(old, 1)}
    moves = list(set_aside.items())
    moves += [(temporary, final) for final, temporary in reversed(list(temporaries.items()))]
    begun = []
    try:
        for source, destination in moves:
            begun.append((source, destination))
            source.replace(destination)
    except BaseException:
        _undo(begun, set_aside)
        raise
    for path in set_aside.values():
        with contextlib.suppress(OSError):  # the new files are in place, so the run has succeeded
            path.unlink()


def _undo(moves: Sequence[tuple[Path, Path]], set_aside: Mapping[Path, Path]) -> None:
    """It stops at the first failure, so that an old first part never joins new ones."""
    try:
        for source, destination in reversed(moves):
            if not os.path.lexists(source):  # the last move may not have happened
                destination.replace(source)
    except OSError as error:
        lines = [
            f"Cannot rename the files in {moves[0][0].parent}: {cause_and_remedy(error)} "
            "The set of files there is not whole. Run again to write it anew."
        ]
        for path, hidden in set_aside.items():
            if os.path.lexists(hidden):
                lines.append(f"  The earlier {path.name} is kept as {hidden}")
        raise Error("\n".join(lines)) from error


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
