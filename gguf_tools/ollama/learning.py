"""Learn a template's layout from the prompts that it gives for marked chats.

Each prompt is cut after the last value of each message, call, tool and parameter. Every part is then an example of
what the body of a loop prints under the conditions of that pass.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Set

from .chats import Context, marked_chat
from .layout import PromptLayout
from .pieces import Path, PromptPiece, Slot, Unreadable, pieces_of, words_after
from .reader import LEARNING_DATE, Reader
from .scopes import CALLS, MESSAGES, TOOLS, GoScope, Loop
from .trees import Atoms, Example, common_start, tree_for


def learned_layout(reader: Reader, shapes: dict[Context, list[str]]) -> PromptLayout:
    """From these chats, less those that are refused or cannot be read. Where two disagree, the earlier wins."""
    cutter, closers = _Cutter(), _closers(reader)
    heads, tails = [], []
    for context, names in shapes.items():
        chats = []
        for chat in (marked_chat(shape, context) for shape in names):
            root = reader.scope(chat)
            with contextlib.suppress(Unreadable):
                if pieces := pieces_of(reader.source.prompt(chat, LEARNING_DATE) or "", root):
                    chats.append((root, cutter.folded(_closed(pieces, closers), root, TOOLS, (), root.values.keys())))
        # What all chats of one context begin with is outside the loop, so it stays when Ollama drops old messages.
        head_size = common_start(tuple(_leading(pieces)) for _, pieces in chats)
        for root, pieces in chats:
            at_hand = root.values.keys()
            of_context = {it: is_true for it, is_true in root.conditions.items() if "$previous" not in it}
            with contextlib.suppress(Unreadable):
                heads.append(Example(of_context, _atoms(pieces[:head_size], (), at_hand)))
                end = head_size + cutter.cut(pieces[head_size:], root, MESSAGES, (), at_hand)
                tails.append(Example(root.conditions, _atoms(pieces[end:], (), at_hand)))
    bodies = defaultdict(tuple, {loop: tree_for(examples) for loop, examples in cutter.examples.items()})
    return PromptLayout((*tree_for(heads), MESSAGES, *tree_for(tails)), bodies, reader.system_in_place)


def _leading(pieces: list[PromptPiece]) -> Iterator[str | Slot | Loop]:
    for atom, path in pieces:
        if path:
            return
        yield atom


def _closers(reader: Reader) -> dict[Loop, list[Atoms]]:
    """The words at the end of a tool or a call that differ if it is bare, the longer first."""
    tools, bare_tools = Context(tools="given"), Context(tools="last is bare")
    pairs = {TOOLS: [("U", tools), ("U", bare_tools)], CALLS: [("UC", tools), ("UB", tools)]}
    closers: dict[Loop, list[Atoms]] = {}
    for loop, chats in pairs.items():
        following = [words_after(reader.pieces(*chat), loop) for chat in chats]
        shared = common_start(it[::-1] for it in following)
        closers[loop] = sorted((it[: len(it) - shared] for it in following), key=len, reverse=True)
    return closers


def _closed(pieces: list[PromptPiece], closers: dict[Loop, list[Atoms]]) -> list[PromptPiece]:
    """Give such words to the pass that they close, since the next could not tell which to print."""
    ends = {
        path[: depth + 1]: number + 1
        for number, (_, path) in enumerate(pieces)
        for depth, (loop, _) in enumerate(path)
        if loop in closers
    }
    pieces = pieces.copy()
    for path, end in ends.items():
        for closer in closers[path[-1][0]]:
            if tuple(it.atom for it in pieces[end : end + len(closer)]) == closer:
                pieces[end : end + len(closer)] = [PromptPiece(word, path) for word in closer]
                break
    return pieces


class _Cutter:
    """Collects the examples of each loop. `at_hand` has the expressions that Go knows in the scope at `path`."""

    def __init__(self) -> None:
        self.examples: dict[Loop, list[Example]] = defaultdict(list)

    def folded(
        self, pieces: list[PromptPiece], scope: GoScope, loop: Loop, path: Path, at_hand: Set[str]
    ) -> list[PromptPiece]:
        """With the loop itself in the place of all its passes."""
        first = next((n for n, it in enumerate(pieces) if it.path and _pass_of(it, path)[0] == loop), None)
        if first is None:
            return pieces
        end = first + self.cut(pieces[first:], scope, loop, path, at_hand)
        return [*pieces[:first], PromptPiece(loop, path), *pieces[end:]]

    def cut(self, pieces: list[PromptPiece], scope: GoScope, loop: Loop, path: Path, at_hand: Set[str]) -> int:
        """Keep an example of each pass of a loop that begins with the first piece, and tell where the last ends."""
        ends = {_pass_of(it, path): n + 1 for n, it in enumerate(pieces) if it.path}
        start, examples = 0, []
        for number, inner in enumerate(scope.loops[loop]):
            end = max(start, ends.get((loop, number), start))
            part, inner_path, known = pieces[start:end], (*path, (loop, number)), at_hand | inner.values.keys()
            for nested in inner.loops:
                part = self.folded(part, inner, nested, inner_path, known)
            examples.append(Example(inner.conditions, _atoms(part, inner_path, known)))
            start = end
        self.examples[loop] += examples
        return start


def _pass_of(piece: PromptPiece, path: Path) -> tuple[Loop | None, int]:
    """Of the loop just inside `path`."""
    is_inside = len(piece.path) > len(path) and piece.path[: len(path)] == path
    return piece.path[len(path)] if is_inside else (None, 0)


def _atoms(pieces: list[PromptPiece], path: Path, at_hand: Set[str]) -> Atoms:
    """Raises `Unreadable` for a value of another scope."""
    for atom, place in pieces:
        if place != path[: len(place)] or (isinstance(atom, Slot) and atom.expression not in at_hand):
            raise Unreadable
    return tuple(it.atom for it in pieces)
