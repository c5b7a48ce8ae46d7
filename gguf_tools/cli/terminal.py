"""Print text that came from files, safely."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..common.records import Record

_WIDEST_COLUMN = 64
_STANDARD_ERROR = 2


def say(text: str, *, stderr: bool = False) -> None:
    """Print with control characters spelled out, so that no name in a file can drive the terminal."""
    stream = sys.stderr if stderr else sys.stdout
    if stream is None:  # it was closed when the process began
        return
    visible = "\n".join(map(_visible, text.split("\n")))
    encoding = stream.encoding or "utf-8"
    try:
        print(visible.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError:
        _discard(stream.fileno())  # or Python would fail on the unwritten text as it exits
        if not stderr:  # progress and warnings are not worth the work, but a lost report is a failure
            raise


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


def show_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns; nothing if there are none."""
    if not rows:
        return
    cells = [[str(cell).replace("\n", "\\n") for cell in row] for row in (headings, *rows)]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    say("\n".join(lines) + "\n")


def show_requirements(requirements: Sequence[str]) -> None:
    """Print why a file needs a recent llama.cpp."""
    say("\n    - ".join(["  Needs a recent llama.cpp, for:", *requirements]))
