"""Conversations and documents in a JSON Lines file."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf_tools.common.errors import Error

logger = logging.getLogger(__name__)

Message = dict[str, Any]

_SUFFIXES = (".jsonl", ".ndjson")
_LIST_KEYS = ("messages", "conversations")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}
_SHAPES = '{"messages": [...]}, {"conversations": [...]}, a list of messages or {"text": "..."}'


@dataclass(frozen=True)
class Conversation:
    """Messages as transformers' chat templates take them, and the tools that they may call."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class JsonLine:
    """One line of the file."""

    place: str  # the file and the line, for errors
    content: Conversation | str


def holds_records(file: Path, text: str) -> bool:
    """Whether the file is named as JSON Lines, and any line has a shape that we know. If not, it is plain text."""
    if file.suffix.lower() not in _SUFFIXES:
        return False
    return any(_has_known_shape(_json_or_text(line)) for line in text.split("\n"))


def warn_if_json_lines(file: Path) -> None:
    """Log a warning if a file that is taken as plain text is named as JSON Lines."""
    if file.suffix.lower() in _SUFFIXES:
        logger.warning("%s is read as plain text, JSON and all, since no line of it is %s.", file, _SHAPES)


def records_in(file: Path, text: str) -> Iterator[JsonLine]:
    """The record on each line that is not blank. Raises `Error` on reaching a line that holds none."""
    for number, line in enumerate(text.split("\n"), 1):  # not splitlines: a JSON string may hold U+2028
        if not line.strip():
            continue
        place = f"{file}, line {number}"
        try:
            value = json.loads(line)
            json.dumps(value, ensure_ascii=False).encode()  # tokenizers refuse half of a surrogate pair
        except UnicodeError as error:
            raise Error(
                f"{place}: a \\u escape is only half of a character. Correct the line, or remove it."
            ) from error
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise Error(f"{place} is not valid JSON ({cause}). Put one whole record on each line.") from error
        if not _has_known_shape(value):
            raise Error(f"{place} holds no messages and no text. Make it {_SHAPES}, or remove it.")
        yield JsonLine(place, content_of(value, place))


def _json_or_text(value: Any) -> Any:
    """What a string spells in JSON, if anything. Data sets often store nested values so."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _listed_messages(value: Any) -> list[Any] | None:
    candidates = [_json_or_text(value.get(key)) for key in _LIST_KEYS] if isinstance(value, dict) else [value]
    return next((each for each in candidates if isinstance(each, list) and any(map(_names_a_speaker, each))), None)


def _names_a_speaker(message: Any) -> bool:
    return isinstance(message, dict) and ("role" in message or "from" in message)


def _has_known_shape(value: Any) -> bool:
    return _listed_messages(value) is not None or (isinstance(value, dict) and isinstance(value.get("text"), str))


def content_of(value: Any, place: str) -> Conversation | str:
    """What a record of a known shape holds. Raises `Error`, which names the `place`, if a part of it is malformed."""
    listed = _listed_messages(value)
    if listed is None:
        return str(value["text"])
    messages = [_message(each, f"{place}, message {number}") for number, each in enumerate(listed, 1)]
    tools = _json_or_text(value.get("tools")) if isinstance(value, dict) else None
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise Error(f'{place}: "tools" is not a list of objects. Give each tool as its JSON schema.')
    return Conversation(messages, tools or None)


def _message(given: Any, place: str) -> Message:
    # A table that is exported as JSON has null for each field that a message lacks, and templates test for the key.
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        message |= {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.pop("value", None)}
    if not isinstance(message.get("role"), str):
        raise Error(f'{place} has no role. Give it "role" and "content", or "from" and "value".')
    if isinstance(calls := message.get("tool_calls"), list) and calls:
        message = {"content": "", **message, "tool_calls": [_with_parsed_arguments(call) for call in calls]}
    return message | {"content": _text_of(message.get("content"), place)}


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's format has a call's arguments as a string of JSON, and templates expect the object."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or "arguments" not in function:
        return call
    return call | {"function": function | {"arguments": _json_or_text(function["arguments"])}}


def _text_of(content: Any, place: str) -> str:
    """Parts are joined, since every template takes a string and only some take a list."""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise Error(f"{place} has content that is missing or is not text. Give a string, or only text parts.")
    return "".join(map(str, texts))
