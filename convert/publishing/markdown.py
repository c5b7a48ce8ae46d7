"""Put text into Markdown so that it stays text."""

import re
from collections.abc import Iterable, Sequence


def as_text(text: str) -> str:
    """Spell Markdown's and HTML's marks as character references, so that text from a source cannot act as markup."""
    return re.sub(r"[\\`*_\[\]<>|&#!~$:@{}]", lambda mark: f"&#{ord(mark[0])};", " ".join(text.split()))


def as_name(name: str) -> str:
    """A tensor's name as code, which keeps its underscores readable. Any other text stays text."""
    return f"`{name}`" if re.fullmatch(r"[\w.]+", name) else as_text(name)


def code_block(lines: Iterable[str], language: str) -> str:
    """Its fence is longer than any that the lines hold."""
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))
