"""Sample chats. Those with marks for texts teach a template's layout, and those with awkward texts check it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

MARK = "Zq7Xj"  # begins each mark, and no word
# A chat's shape has a letter for each message, and each call is followed by its result.
#   U user   S system   A answer   T answer with thinking
#   C call   D call with text   E call with thinking   F call with both   B call with no arguments   P two calls
CALLS = "CDEFBP"
_WITH_TEXT, _WITH_THINKING = "USATDF", "TEF"
_ROTATIONS: dict[str, list[int | None]] = {
    "none": [],
    "given": [0, None, 1, 2, 3],
    "last is bare": [None, 3, None],
    "nested": [0],
}
_NESTED = {"type": "object", "properties": {"a": {"type": "array", "items": {"type": "integer"}}}, "required": ["a"]}


@dataclass(frozen=True)
class Context:
    """What a request sets for a whole chat."""

    system: Literal["none", "empty", "given"] = "none"
    tools: Literal["none", "given", "last is bare", "nested"] = "none"  # a bare tool has no parameters
    thinking: Literal["unset", "on", "off", "low", "high"] = "unset"


@dataclass(frozen=True)
class Chat:
    """Messages and tools as transformers takes them, but with `thinking` as Ollama names it."""

    shape: str
    context: Context
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]


class _Marks:
    """Texts that no template holds, and that differ from each other."""

    def __init__(self) -> None:
        self._numbers: Iterator[int] = itertools.count()

    def name(self) -> str:
        return f"{MARK}{next(self._numbers):04}"  # nine letters and digits, as Mistral's ids must be

    def text(self) -> str:
        """What is left of its edges tells how a template trims, and its quote tells whether it escapes."""
        return f'\n\n\n\n\n\v{self.name()}"\v\n\n\n\n\n'

    def description(self) -> str:
        return f'{self.name()}"'

    def arguments(self) -> dict[str, Any]:
        values = [self.name(), [self.name(), self.name()], True, self.name()]
        return {self.name(): value for value in values}

    def schemas(self) -> list[dict[str, Any]]:
        """TypeScript spells each of these types otherwise than JSON Schema does."""
        return [
            {"type": "integer", "description": self.name()},
            {"type": "array", "items": {"type": "string"}, "description": self.name()},
            {"type": "string", "enum": [self.name(), self.name()]},
            {"type": "integer"},
        ]


class _AwkwardTexts(_Marks):
    def name(self) -> str:
        return f"name{next(self._numbers):05}"

    def text(self) -> str:
        number = next(self._numbers)
        return f' It\'s "{number}" <é> & \\ {{{{ so }}}}\n\non. \n' if number % 2 else f"Text {number}."

    def description(self) -> str:
        return 'Is "a" < b, é?'

    def arguments(self) -> dict[str, Any]:
        return {"a": 'Zürich, <"b">', "b": 3, "c": False, "d": {"e": [1.5, None], "f": []}}

    def schemas(self) -> list[dict[str, Any]]:
        kinds = [{"type": kind, "description": self.description()} for kind in ("string", "boolean", "number")]
        return [*kinds, {"type": "string", "description": "One.", "enum": ["a", "b"]}, *super().schemas()[3:]]


def marked_chat(shape: str, context: Context) -> Chat:
    """A chat in whose prompt each value can be found."""
    return _chat(shape, context, _Marks())


def awkward_chat(shape: str, context: Context) -> Chat:
    """A chat with quotes, accents, braces and loose white space."""
    return _chat(shape, context, _AwkwardTexts())


def _chat(shape: str, context: Context, texts: _Marks) -> Chat:
    tools = [_tool(texts, it) for it in _ROTATIONS[context.tools]]  # first, so that they are alike in all chats
    if context.tools == "nested":
        parameters = tools[0]["function"]["parameters"]
        parameters["properties"] = dict.fromkeys(parameters["properties"], _NESTED)
    systems = {"none": [], "empty": [""], "given": [texts.text()]}[context.system]
    messages: list[dict[str, Any]] = [{"role": "system", "content": text} for text in systems]
    for letter in shape:
        role = {"U": "user", "S": "system"}.get(letter, "assistant")
        message: dict[str, Any] = {"role": role, "content": texts.text() if letter in _WITH_TEXT else ""}
        if letter in _WITH_THINKING:
            message["thinking"] = texts.text()
        if letter in CALLS:
            message["tool_calls"] = [_call(texts, is_bare=letter == "B") for _ in range(2 if letter == "P" else 1)]
        messages += [message, *(_result(call, texts) for call in message.get("tool_calls", []))]
    return Chat(shape, context, messages, tools)


def _call(texts: _Marks, *, is_bare: bool) -> dict[str, Any]:
    function = {"name": texts.name(), "arguments": {} if is_bare else texts.arguments()}
    return {"id": texts.name(), "type": "function", "function": function}


def _result(call: dict[str, Any], texts: _Marks) -> dict[str, Any]:
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": texts.text()}


def _tool(texts: _Marks, rotation: int | None) -> dict[str, Any]:
    """With a rotation, each kind of parameter comes first in some tool. Without, the tool is bare."""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    if rotation is not None:
        schemas = texts.schemas()
        parameters["properties"] = {texts.name(): it for it in schemas[rotation:] + schemas[:rotation]}
        parameters["required"] = list(parameters["properties"])[rotation % 2 :: 2]
    function = {"name": texts.name(), "description": texts.description(), "parameters": parameters}
    return {"type": "function", "function": function}
