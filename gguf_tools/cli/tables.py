"""Print tables that fit the screen. No word is ever broken, so that a path or a command can be copied."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from .terminal import say

if TYPE_CHECKING:
    from ..checking.report import TransformSummary

_USUAL_WIDTH = 80
_GAP, _INDENT = 2, 4
_NARROWEST_TEXT = 24  # of a last column that is wrapped
_NUMBER_IN_A_NAME = re.compile(r"(?<=\.)\d+(?=\.)")

Row = TypeVar("Row", bound=tuple[object, ...])


def _width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else _USUAL_WIDTH


def wrapped(text: str, indent: str = "", hanging: str = "  ") -> str:
    """A paragraph in lines that fit. A flag stays with the command before it."""
    glued = text.replace(" --", "\N{NO-BREAK SPACE}--")
    return "\n".join(_wrap(glued, _width(), indent, indent + hanging)).replace("\N{NO-BREAK SPACE}--", " --")


def _wrap(text: str, width: int, initial_indent: str = "", subsequent_indent: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(
        width, initial_indent, subsequent_indent, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(text) or [""]


def show_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns; nothing if there are none. Columns that do not fit go on a further line."""
    if not rows:
        return
    cells = [[str(cell).replace("\n", "\\n") for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    longest_word = max(len(word) for row in cells for word in row[-1].split() or [""])
    screen = _width()
    starts = _starts([*widths[:-1], min(widths[-1], max(longest_word, _NARROWEST_TEXT))], screen)
    lines = []
    for *leading, last in cells:
        line, before = "", -1
        for cell, start in zip([*leading, ""], starts, strict=True):
            if start <= before:
                lines.append(line)
                line = ""
            line, before = line.ljust(start) + cell, start
        first, *others = _wrap(last, max(screen - starts[-1], 1))
        lines += [line + first, *(" " * starts[-1] + other for other in others)]
    say("\n".join(line.rstrip() for line in lines if line.strip()) + "\n")


def _starts(widths: Sequence[int], screen: int) -> list[int]:
    """Where each column begins on its line."""
    starts: list[int] = []
    at = 0
    for width in widths:
        if starts and at + width > screen:
            at = _INDENT
        starts.append(at)
        at += width + _GAP
    return starts


def like_layers(rows: Iterable[tuple[str, Row]], *, apart: bool = False) -> list[tuple[str, int, Row]]:
    """Group the tensors whose names differ only in their numbers, and whose rows are the same. Each has its count."""
    if apart:
        return [(name, 1, row) for name, row in rows]
    groups: dict[tuple[str, Row], list[str]] = {}
    for name, row in rows:
        groups.setdefault((_NUMBER_IN_A_NAME.sub("*", name), row), []).append(name)
    return [(pattern if len(names) > 1 else names[0], len(names), row) for (pattern, row), names in groups.items()]


def show_transform(transform: "TransformSummary") -> None:
    """Print one line on what `--transform` did."""
    scaled = f"{transform.scaled_tensors} tensors have scaled channels"
    rotated = f"{transform.rotated_tensors} tensors are rotated in blocks of {transform.block_size}"
    parts = [
        text for text, count in ((scaled, transform.scaled_tensors), (rotated, transform.rotated_tensors)) if count
    ]
    say(wrapped(f"Transform: {' and '.join(transform.steps)}; {', and '.join(parts)}", "  "))


def show_accepted(accepted: Mapping[str, str]) -> None:
    """Print how a file differs from its source, if it records that."""
    if accepted:
        lines = (wrapped(f"- {name}: {text}", "    ") for name, text in accepted.items())
        say("\n".join(["  Differs from its source, as was accepted:", *lines]))


def show_requirements(requirements: Sequence[str]) -> None:
    """Print why a file needs a recent llama.cpp."""
    say("\n".join(["  Needs a recent llama.cpp, for:", *(wrapped(f"- {need}", "    ") for need in requirements)]))
