"""Print text that came from files, safely."""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from ..common.records import Record

_STANDARD_ERROR = 2
_ERASE_LINE = "\r\x1b[K"


def is_interactive() -> bool:
    """Whether standard error is a terminal on which a line can be drawn over."""
    in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    return not in_ci and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class _Screen:
    """The status line, which gives way to all other output."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.last_line = 0.0  # when it was printed, by `time.monotonic`
        self.has_bar = False
        self._status = ""

    def show_status(self, text: str) -> None:
        """Draw it over the last one. Empty text erases it."""
        with self.lock, contextlib.suppress(OSError):
            if text != self._status and not self.has_bar:
                self._status = text
                shown, room = _visible(text), shutil.get_terminal_size().columns - 1
                if len(shown) > room:  # a line that wraps cannot be erased
                    shown = f"{shown[: room // 2 - 3]}...{shown[-(room // 2) :]}"
                print(_ERASE_LINE + _encodable(shown, sys.stderr), end="", file=sys.stderr, flush=True)


SCREEN = _Screen()


def say(text: str, *, stderr: bool = False) -> None:
    """Print with control characters spelled out, so that no name in a file can drive the terminal."""
    stream = sys.stderr if stderr else sys.stdout
    if stream is None:  # it was closed when the process began
        return
    visible = "\n".join(map(_visible, text.split("\n")))
    try:
        with SCREEN.lock:
            SCREEN.show_status("")
            SCREEN.last_line = time.monotonic()
            print(_encodable(visible, stream), file=stream, flush=True)
    except OSError:
        _discard(stream.fileno())  # or Python would fail on the unwritten text as it exits
        if not stderr:  # progress and warnings are not worth the work, but a lost report is a failure
            raise


def _encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _discard(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, descriptor)
    os.close(null)


def open_closed_streams() -> None:
    """Point closed standard streams at the null device.

    Otherwise an output file would get the number of one, and what a library prints would land in the model.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STANDARD_ERROR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115 - it lasts as long as the process


def _visible(line: str) -> str:
    if line.isprintable():
        return line
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in line)


def show_json(content: "Record | Sequence[Record]") -> None:
    """Print a report, or an array of them."""
    import json  # not at the top, since `--help` needs none

    say(json.dumps(content, indent=2, default=lambda record: record.model_dump()))
