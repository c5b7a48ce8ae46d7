"""Derive a Go template from a Jinja one, by rendering sample chats. No model is known here by name."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from . import go
from .chats import Context, marked_chat
from .comparing import CHECKING_DATE, differences
from .learning import learned_layout
from .pieces import PromptPiece, Slot
from .reader import LEARNING_DATE, Reader
from .replies import CallSyntax, ThinkingTags, answer_ends, call_ends, call_syntax, tag_lines, thinking_tags
from .scopes import CALLS, CONTENT, TOOLS
from .source import SourceTemplate

# The letters are explained in chats.py. The layout is learned from the first of each pair, and checked on both.
_PLAIN_SHAPES = ("U UAU UAUAU UA UAUA AU AUAU", "UAUAUAUAU")
_LATER_SYSTEM_SHAPES = ("UASU USAU UAUS", "UASUAUSAU")
_THINKING_SHAPES = ("UTU UT UTUTU UAUT UTUA TU", "UTUAUTU")
_CALL_SHAPES = ("UC UD UP UB UCC UDD UBP UCU UCA UAUCD UCDAUDCAU UPBAU UCAUC CC DC CAU DAU", "UAUPCAUDBP")
_THINKING_CALL_SHAPES = ("UE UF UEE UFF UEU UFU UET UTUEF UEFTUFETU UETUE UFTUF EAU FTU", "UTUECTUCEP")
_SORTED_TOOLS = (
    "Ollama sorts a tool's parameters and a call's arguments by name, and drops the schema keywords that it does not "
    "know, such as default and minimum."
)


@dataclass
class Derived:
    """A template, with what goes beside it."""

    template: str | None = None
    parser: str | None = None
    turn_ends: list[str] = field(default_factory=list)
    never_ends: str = ""  # text that comes in the middle of a reply, so no token in it may stop one
    unmatched: dict[str, str] = field(default_factory=dict)


def derive(source: SourceTemplate, special_tokens: Collection[str]) -> Derived:
    """`source` is changed to take the liberties that it needs. Raises `ChildFailure` past the sandbox's limits."""
    reader = Reader(source)
    source.content_in_parts = not _shows(reader, "U", Context(), CONTENT)
    if not _shows(reader, "U", Context(), CONTENT):
        return Derived(
            unmatched={"chat": "Ollama gets no template, since the source's fails on a user's message or alters it."}
        )
    unmatched = _settle_bos(source) | _settle_date(reader) | _settle_system(reader)
    thinking, ends = thinking_tags(reader), answer_ends(reader, special_tokens)
    calls, of_tools = _settle_tools(reader, thinking, ends)
    modes, of_thinking = _thinking_modes(reader, thinking)
    layout = learned_layout(reader, _shapes(reader, modes, thinking, calls, to_check=False))
    found = differences(reader, layout, _shapes(reader, modes, thinking, calls, to_check=True))
    for feature, sentence in [*of_tools.items(), *of_thinking.items(), *found.items()]:
        unmatched[feature] = f"{unmatched.get(feature, '')} {sentence}".strip()
    return Derived(
        template=go.joined([*tag_lines(thinking, calls), *layout.go_lines()]),
        parser="harmony" if thinking and thinking.is_harmony else (calls or CallSyntax()).parser,
        turn_ends=ends + (call_ends(reader, special_tokens) if source.one_call_a_message else []),
        never_ends="".join(thinking or ()),
        unmatched=unmatched,
    )


def _shows(reader: Reader, shape: str, context: Context, expression: str) -> bool:
    return any(isinstance(it, Slot) and it.expression == expression for it, _ in reader.pieces(shape, context))


def _settle_bos(source: SourceTemplate) -> dict[str, str]:
    if (source.with_bos(marked_chat("U", Context()), LEARNING_DATE) or "").startswith(source.added_bos):
        return {}
    return {"bos": f"Ollama begins the prompt with {source.added_bos!r}, as the file asks, and the template does not."}


def _settle_date(reader: Reader) -> dict[str, str]:
    """If anything but a date that Go can print changes with the day, it would be frozen in the template."""
    settings: list[Any] = [("none", "given"), ("none", "given"), ("unset", "on", "off")]
    for context in itertools.starmap(Context, itertools.product(*settings)):
        if reader.pieces("UAU", context, LEARNING_DATE) != reader.pieces("UAU", context, CHECKING_DATE):
            reader.source.iso_dates = True
            return {"date": "Ollama lacks the source's format, so it gives YYYY-MM-DD wherever that asks for the time."}
    return {}


def _settle_system(reader: Reader) -> dict[str, str]:
    if not reader.text("U", Context(system="given")):
        reader.source.system_in_first_message, reader.system_in_place = True, False
        return {"system": "The source refuses a system prompt. Ollama puts any system text before the first message's."}
    reader.system_in_place = any(_keeps_order(reader.pieces(shape, Context()), shape) for shape in ("UASU", "UAUS"))
    return {}


def _keeps_order(pieces: list[PromptPiece], shape: str) -> bool:
    return [it.path[0][1] for it in pieces if it.path] == list(range(len(shape)))


def _settle_tools(
    reader: Reader, thinking: ThinkingTags | None, ends: list[str]
) -> tuple[CallSyntax | None, dict[str, str]]:
    """Ollama offers tools if the template names them, so it must not unless the calls can be read too."""
    source, given = reader.source, Context(tools="given")
    if marked_chat("U", given).tools[0]["function"]["name"] not in reader.text("U", given):
        return None, {}
    refused = "So Ollama refuses a request with tools."
    if not _can_list_tools(reader):
        return None, {"tools": f"The source lists tools in a way that the Go template cannot follow. {refused}"}
    calls = call_syntax(reader, thinking, ends)
    if calls is None:
        return None, {"tools": f"The source shows no calls in a syntax that Ollama can parse. {refused}"}
    unmatched = {"tool_schemas": _SORTED_TOOLS}
    if calls.is_printed and not any((CALLS, 1) in it.path for it in reader.pieces("UP", given)):
        source.one_call_a_message = True
        unmatched["parallel_calls"] = "The source takes one call in a message. Ollama gives each a message of its own."
    return calls, unmatched


def _can_list_tools(reader: Reader) -> bool:
    """Whether they can be read, and each tool's values all come before the next tool's."""
    paths = [it.path for it in reader.pieces("U", Context(tools="given")) if TOOLS in dict(it.path)]
    numbers = [path[0][1] for path in paths]
    return bool(numbers) and numbers == sorted(numbers)


def _thinking_modes(reader: Reader, thinking: ThinkingTags | None) -> tuple[list[Any], dict[str, str]]:
    """Those that change the prompt, after the one that Ollama takes if a request names none."""

    def prompts(mode: Any) -> list[str]:
        contexts = [Context(thinking=mode), Context("given", "given", mode)]
        return [reader.text(shape, context) for context in contexts for shape in ("U", "UTUAU", "UE")]

    usual, others = ("on", ("off", "low", "high")) if thinking else ("unset", ("off",))
    given = {mode: prompts(mode) for mode in ("unset", "on", *others)}
    modes = [usual, *(mode for mode in others if given[mode] != given[usual])]
    if given["unset"] == given["on"]:
        return modes, {}
    if thinking:
        return modes, {"thinking": "Ollama turns thinking on unless a request turns it off, and the source does not."}
    return modes, {"thinking": "Ollama refuses to turn thinking on, since the template shows no tags around it."}


def _shapes(
    reader: Reader, modes: list[Any], thinking: ThinkingTags | None, calls: CallSyntax | None, *, to_check: bool
) -> dict[Context, list[str]]:
    shapes = {}
    with_later_system = reader.system_in_place or (to_check and not reader.source.system_in_first_message)
    tool_lists: list[Any] = ["none", "given"] if calls else ["none"]
    systems: list[Any] = ["none", "given", "empty"]
    for tools, mode, system in itertools.product(tool_lists, modes, systems):
        groups = [_PLAIN_SHAPES]
        if system != "empty":
            groups += [_LATER_SYSTEM_SHAPES] if with_later_system else []
            groups += [_THINKING_SHAPES] if thinking else []
            groups += [_CALL_SHAPES] if calls else []
            groups += [_THINKING_CALL_SHAPES] if calls and thinking else []
        names = [name for learned, unseen in groups for name in f"{learned} {unseen * to_check}".split()]
        if calls and not (calls.is_printed or to_check):  # nothing would show where a message with only calls begins
            names = [name for name in names if not set(name) & set("CEBP")]
        shapes[Context(system, tools, mode)] = names
    if calls:
        shapes[replace(next(iter(shapes)), tools="last is bare")] = ["U", "UAU", "AU"]
    if calls and to_check:
        shapes[replace(next(iter(shapes)), tools="nested")] = ["U"]
    return shapes
