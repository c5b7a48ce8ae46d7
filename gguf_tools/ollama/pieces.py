"""Cut a prompt into the template's own words and the values of the chat, and tell which scope each value is of."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from .chats import MARK
from .forms import JSON, Form
from .scopes import RESULT_NAME, WHOLE_TOOL, GoScope, Loop

TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]")  # the usual look of a special token
_WORD = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_ONLY_ONCE = ("$call.ID", "$call.Function.Name")  # where they come again, they are a result's


class Slot(NamedTuple):
    """A place where the template prints a value."""

    expression: str
    form: Form


Atom = str | Slot | Loop
Path = tuple[tuple[Loop, int], ...]  # the pass of each loop around a scope


class PromptPiece(NamedTuple):
    """The path is empty for most words, and for a value that may stand anywhere, such as the system prompt."""

    atom: Atom
    path: Path = ()


class Unreadable(Exception):
    """The prompt has a value in a form or at a place that we cannot give it in Go."""


class _Sought(NamedTuple):
    text: str
    piece: PromptPiece


def pieces_of(prompt: str, root: GoScope) -> list[PromptPiece]:
    """For the prompt of a marked chat. Raises `Unreadable` if part of a mark is left among the words."""
    sought = sorted(_sought_in(root, ()), key=lambda it: -len(it.text))
    found: dict[int, _Sought] = {}
    free = prompt  # what is found is blanked out in it, so a whole is found before its parts
    for each in sought:
        is_of_the_root = not each.piece.path
        while (is_of_the_root or MARK in each.text) and (start := free.find(each.text)) >= 0:
            found[start] = each
            free = free[:start] + "\0" * len(each.text) + free[start + len(each.text) :]
            if isinstance(each.piece.atom, Slot) and each.piece.atom.expression in _ONLY_ONCE:
                break
    if MARK.lower() in free.lower():
        raise Unreadable
    found |= _unmarked(free, found, sought, root)
    pieces, end = [], 0
    for start, (text, piece) in sorted(found.items()):
        pieces += [*_words(prompt[end:start]), piece]
        end = start + len(text)
    return [*pieces, *_words(prompt[end:])]


@lru_cache(maxsize=256)
def _words(text: str) -> list[PromptPiece]:
    return [PromptPiece(word) for word in _WORD.findall(text)]


def _sought_in(scope: GoScope, path: Path) -> Iterator[_Sought]:
    for expression, (value, forms) in scope.values.items():
        place = () if expression == RESULT_NAME else path  # the name may be that of another result's call
        texts = {form.apply(value): form for form in reversed(forms)} if value != "" else {}
        if expression in (WHOLE_TOOL, "$function", "$schema", "json $value") and not isinstance(value, str | bool):
            texts.setdefault(repr(value), JSON)  # Go cannot print as Python does, and JSON is the nearest
        yield from (_Sought(text, PromptPiece(Slot(expression, form), place)) for text, form in texts.items())
    for loop, passes in scope.loops.items():
        for number, inner in enumerate(passes):
            yield from _sought_in(inner, (*path, (loop, number)))


def _unmarked(free: str, found: dict[int, _Sought], sought: list[_Sought], root: GoScope) -> dict[int, _Sought]:
    """A type or a bool has no mark, so it is sought only between its name and the next value."""
    more = {}
    for start, (text, (slot, path)) in found.items():
        if isinstance(slot, Slot) and slot.expression == _scope_at(root, path).key:
            end = start + len(text)
            gap = free[end:].partition("\0")[0]
            own = (it for it in sought if it.piece.path == path and it.text in gap)
            if first := min(own, key=lambda it: gap.index(it.text), default=None):
                more[end + gap.index(first.text)] = first
    return more


def words_after(pieces: Sequence[PromptPiece], loop: Loop) -> tuple[str, ...]:
    """Those between the last value of a loop and any next value."""
    last = max((number for number, it in enumerate(pieces) if loop in dict(it.path)), default=len(pieces))
    return tuple(str(it.atom) for it in takewhile(lambda it: isinstance(it.atom, str), pieces[last + 1 :]))


def _scope_at(root: GoScope, path: Path) -> GoScope:
    for loop, number in path:
        root = root.loops[loop][number]
    return root
