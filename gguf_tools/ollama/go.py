"""Write text in the syntax of Go's templates, so that it stays text there and in a Modelfile."""

import textwrap
from collections.abc import Iterable

_ESCAPES = {"\\": r"\\", '"': r"\"", "\n": r"\n", "\t": r"\t"}


def string(text: str) -> str:
    """A string constant of printable characters, with no two quotes in a row inside it."""
    return '"' + "".join(_ESCAPES.get(it) or (it if it.isprintable() else _bytes(it)) for it in text) + '"'


def _bytes(character: str) -> str:
    errors = "surrogateescape" if "\udc80" <= character <= "\udcff" else "replace"
    return "".join(rf"\x{byte:02x}" for byte in character.encode(errors=errors))


def can_be_bare(text: str) -> bool:
    """Whether it may stand between two actions, outside any string constant."""
    return text.isprintable() and "{" not in text and '""' not in text


def indented(lines: Iterable[str]) -> list[str]:
    """One level deeper."""
    return [textwrap.indent(line, "  ") for line in lines]


def joined(lines: Iterable[str]) -> str:
    """A template from lines that each begin with an action, which is made to drop the white space before it."""
    return "\n".join(line.replace("{{ ", "{{- ", 1) for line in "\n".join(lines).split("\n"))
