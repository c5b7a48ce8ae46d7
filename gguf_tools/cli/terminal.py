"""Print text that came from files, and end the process with the right code."""

import contextlib
import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING

from ..common.errors import Error

if TYPE_CHECKING:
    from ..writing.report import Record

CHECK_FAILED = 3


def say(text: str, *, stderr: bool = False) -> None:
    """Print with control characters spelled out, so that no name in a file can drive the terminal."""
    stream = sys.stderr if stderr else sys.stdout
    lines = (line if line.isprintable() else "".join(map(_visible, line)) for line in text.split("\n"))
    encoding = stream.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        say(f"warning: {warning}", stderr=True)


def _visible(character: str) -> str:
    return character if character.isprintable() else character.encode("unicode_escape").decode()


def show_json(content: "Record | Sequence[Record]") -> None:
    say(json.dumps(content, indent=2, default=lambda record: record.model_dump()))


def show_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        cells = [[str(cell).replace("\n", "\\n") for cell in row] for row in (headings, *rows)]
        widths = [min(max(map(len, column)), 64) for column in zip(*cells, strict=True)]
        say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells) + "\n")


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(_number: int, _frame: FrameType | None) -> None:
    raise _Terminated


@contextlib.contextmanager
def exit_on_failure(verbose: bool) -> Iterator[None]:
    gc.set_threshold(100_000)  # imports and vocabularies make many objects, and no garbage
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    except KeyboardInterrupt as stop:
        say("Interrupted. No file was left half written.", stderr=True)
        # At once: a normal exit would wait for threads that are compiling, flushing or downloading.
        os._exit(128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT))
    except BrokenPipeError:
        raise  # click ends quietly when a reader such as `head` has left
    except Exception as error:
        if verbose:
            say(traceback.format_exc(), stderr=True)
        if isinstance(error, Error):
            say(f"error: {error}", stderr=True)
        else:
            say(f"error: unexpected {error!r}. Please report it, with the output of --verbose.", stderr=True)
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
        gc.freeze()  # or Python would spend a fifth of a second on numba's objects as it exits
