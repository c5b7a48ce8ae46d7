"""Print text that came from files, safely."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..common.records import Record

_WIDEST_COLUMN = 64


def say(text: str, *, stderr: bool = False) -> None:
    """Print with control characters spelled out, so that no name in a file can drive the terminal."""
    stream = sys.stderr if stderr else sys.stdout
    visible = "\n".join(map(_visible, text.split("\n")))
    encoding = stream.encoding or "utf-8"
    print(visible.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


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
