"""Find how the model marks its thinking, its calls and the end of its turn, and tell Ollama's parsers of it."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from . import go
from .chats import Context, marked_chat
from .pieces import TAG, PromptPiece, Slot, words_after
from .reader import Reader
from .scopes import CALL_NAME, CALLS, CONTENT, MESSAGES, THINKING
from .trees import common_start

_THINKS = Context(thinking="on")
_CLOSING_TAG = re.compile(r"</(?:\w+:)?think\w*>|\[/THINK\]")
_HARMONY_THINKING = "<|channel|>analysis<|message|>"
_JSON_AFTER_TAG = re.compile(r"(<\|?\w+\|?>) followed by a JSON")  # Granite 3 prints no calls, and only asks for them
_QWEN_XML_CALL = re.compile(r"<tool_call>\s*<function=\w+>\s*<parameter=\w+>")


class ThinkingTags(NamedTuple):
    """What the model puts around its thinking."""

    opening: str
    closing: str

    @property
    def is_harmony(self) -> bool:
        """Whether they are of gpt-oss's format, which only Ollama's built-in parser of it can read."""
        return self.opening.endswith(_HARMONY_THINKING)


def thinking_tags(reader: Reader) -> ThinkingTags | None:
    """From an answer with thinking or, if the template leaves that out, from the tag that it cuts answers at."""
    pieces = reader.pieces("UT", _THINKS)
    slots = [number for number, it in enumerate(pieces) if _expression(it) in (THINKING, CONTENT)]
    if [_expression(pieces[it]) for it in slots[-2:]] == [THINKING, CONTENT]:
        before = [it.atom for it in pieces[: slots[-2]]]
        asked = [it.atom for it in reader.pieces("U", _THINKS)]
        opening = _text(before[common_start([before, asked]) :]) or _last_tag(before)
        tags = ThinkingTags(opening, _text([it.atom for it in pieces[slots[-2] + 1 : slots[-1]]]))
    elif found := _CLOSING_TAG.search(reader.source.template):
        tags = ThinkingTags(found[0].replace("/", ""), found[0])
    else:
        return None
    return tags if all(tags) and all(map(go.can_be_bare, tags)) else None


class CallSyntax(NamedTuple):
    """Ollama's general parser waits for `tag`, and then for a tool's name and a JSON object."""

    tag: str = ""  # without one, a reply that begins with a brace is taken for a call
    parser: str | None = None
    is_printed: bool = True  # whether the template shows earlier calls


def call_syntax(reader: Reader, thinking: ThinkingTags | None, ends: Collection[str]) -> CallSyntax | None:
    """None if no parser of Ollama's can read a call as the template writes it."""
    if thinking and thinking.is_harmony:
        return CallSyntax(parser="harmony")
    context = replace(_THINKS, tools="given")
    function, text = marked_chat("UC", context).messages[1]["tool_calls"][0]["function"], reader.text("UC", context)
    asked = [it.atom for it in reader.pieces("U", context)]
    if _QWEN_XML_CALL.search(text, max(text.find(function["name"]) - 40, 0)):
        if not thinking:
            return CallSyntax(parser="qwen3-coder")
        return CallSyntax(parser="qwen3.5") if _text(asked).endswith("<think>") else None
    pieces = reader.pieces("UC", context)
    name_at = next((number for number, it in enumerate(pieces) if _expression(it) == CALL_NAME), None)
    if name_at is None:
        described = _JSON_AFTER_TAG.search(reader.text("U", context))
        return CallSyntax(described[1], is_printed=False) if described else None
    before, answer = [it.atom for it in pieces[:name_at]], [it.atom for it in reader.pieces("UAU", context)]
    opening = _text(before[max(common_start([before, asked]), common_start([before, answer])) :])
    reply = opening + text[text.index(function["name"]) :]
    if _arguments_in(reply, function["name"]) != function["arguments"]:
        return None
    if any(end in opening for end in ends) or (thinking and not _ends_thinking_before_a_call(reader, thinking)):
        return None
    for tag in thinking or ():
        opening = opening.replace(tag, "")
    tag = opening.partition("{")[0].strip()
    if found := TAG.search(tag):
        tag = found[0]
    return CallSyntax(tag) if go.can_be_bare(tag) and (tag or opening.startswith("{")) else None


def _ends_thinking_before_a_call(reader: Reader, thinking: ThinkingTags) -> bool:
    """With the same tag as before an answer. If not, Ollama would take the call for more thinking."""
    pieces = reader.pieces("UE", replace(_THINKS, tools="given"))
    at = next((number for number, it in enumerate(pieces) if _expression(it) == THINKING), None)
    return at is None or _text([it.atom for it in pieces[at:]]).startswith(thinking.closing)


def _arguments_in(reply: str, name: str) -> Any:
    """What Ollama takes for them: the first JSON object, or a part of it under one of the usual keys."""
    for brace in re.finditer("{", reply):
        with contextlib.suppress(ValueError):
            found = json.JSONDecoder().raw_decode(reply, brace.start())[0]
            return next(_nested_arguments(found, name), found)
    return None


def _nested_arguments(value: Any, name: str) -> Iterator[Any]:
    if isinstance(value, dict) and ("name" in value or name in value):
        arguments = value.get("arguments", value.get("parameters")) if "name" in value else value[name]
        yield json.loads(arguments) if isinstance(arguments, str) else arguments
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _nested_arguments(inner, name)


def tag_lines(thinking: ThinkingTags | None, calls: CallSyntax | None) -> list[str]:
    """Go that never runs. Ollama finds the tags in a template's tree, as the bare text around these two fields."""
    lines = []
    if thinking:
        lines.append(f"{{{{ range .Messages }}}}{thinking.opening}{{{{ .Thinking }}}}{thinking.closing}{{{{ end }}}}")
    if calls and calls.tag:
        lines.append(f"{{{{ if .ToolCalls }}}}{calls.tag}{{{{ end }}}}")
    return lines and [
        "{{ if false }}{{/* Ollama reads the tags of a reply from this */}}",
        *go.indented(lines),
        "{{ end }}",
    ]


def answer_ends(reader: Reader, special: Collection[str]) -> list[str]:
    """The special token that the template puts first after an answer, if there is one."""
    for shape in ("UA", "UAU"):  # some templates end an answer only by beginning the next message
        pieces = takewhile(lambda it: (MESSAGES, 2) not in it.path, reader.pieces(shape, Context()))
        text = "".join(words_after(list(pieces), MESSAGES))
        if found := [it for it in special if it in text]:
            return [min(found, key=lambda it: (text.index(it), -len(it)))]
    return []


def call_ends(reader: Reader, special: Collection[str]) -> list[str]:
    """For a template with one call in a message: any special token that comes right after it."""
    return [it for it in words_after(reader.pieces("UC", Context(tools="given")), CALLS)[:1] if it in special]


def _expression(piece: PromptPiece) -> str:
    return piece.atom.expression if isinstance(piece.atom, Slot) else ""


def _text(atoms: list[Any]) -> str:
    return "".join(it for it in atoms if isinstance(it, str)).strip()


def _last_tag(atoms: list[Any]) -> str:
    last = _text(atoms[-4:])
    return next((it for it in TAG.findall(last) if last.endswith(it)), "")
