"""Write any conversation for any model: in its chat template, in the fullest form that the template keeps."""

import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from gguf_tools.common.errors import Error
from gguf_tools.container.values import Metadata

from .chat_template import ChatTemplate, has_chat_template
from .conversations import Conversation, Message

logger = logging.getLogger(__name__)

_REASONING = "reasoning_content"
_SHORT_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
_LONG_SYSTEM_CHARACTERS = 400
_SPELLING = re.compile(r"\\[nt]|\W")  # what a template may escape or strip


class ChatWriter:
    """Never fails. With no template, or one that takes no form of a conversation, that is a plain transcript."""

    def __init__(self, metadata: Metadata) -> None:
        self._template = ChatTemplate(metadata) if has_chat_template(metadata) else None

    def write(self, chat: Conversation) -> str:
        """The chat's reasoning is to be in `reasoning_content`, and its calls in OpenAI's form."""
        if chat.messages[0]["role"] != "system" and self._has_long_system_prompt:
            chat = replace(chat, messages=[_SHORT_SYSTEM, *chat.messages])
        for form in _forms(chat) if self._template else ():
            if (text := self._rendered(form)) and _is_kept(form, text):
                return text
        plain = _with_reasoning_as_text(_with_calls_as_text(_with_tools_as_text(chat)))
        return "\n\n".join(f"{message['role'].title()}: {message['content']}" for message in plain.messages)

    @cached_property
    def _has_long_system_prompt(self) -> bool:
        """Whether the template has a default one, which would be most of every chat."""
        asked = {"role": "user", "content": "Hello"}
        default, short = (self._rendered(Conversation(each)) for each in ([asked], [_SHORT_SYSTEM, asked]))
        return bool(short) and len(default) > len(short) + _LONG_SYSTEM_CHARACTERS

    def _rendered(self, chat: Conversation) -> str:
        """Empty if the template fails."""
        thinks = any(message.get(_REASONING) for message in chat.messages)
        try:
            return self._template.render(chat, enable_thinking=thinks) if self._template else ""
        except Error as error:
            logger.debug("%s", error)
            return ""


def _forms(chat: Conversation) -> Iterator[Conversation]:
    """The chat, and then each different simpler form of it, with the fewest changes first."""
    steps: list[Callable[[Conversation], Conversation]] = [
        _with_reasoning_as_text,
        _with_tools_as_text,
        _with_calls_as_text,
        _without_system_role,
    ]
    seen = []
    for count in range(len(steps) + 1):
        for chosen in itertools.combinations(steps, count):
            form = chat
            for step in chosen:
                form = step(form)
            if form not in seen:
                seen.append(form)
                yield form


def _is_kept(chat: Conversation, text: str) -> bool:
    """Many templates drop earlier reasoning, and remarks beside a call. The model never sees those in use either."""
    letters, messages = _SPELLING.sub("", text), chat.messages

    def has(part: str) -> bool:
        return _SPELLING.sub("", part) in letters

    parts = [message["content"] for message in messages if "tool_calls" not in message]
    parts += [tool["function"].get("description", "") for tool in chat.tools or ()]
    for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        parts += [call["name"], *(value for value in call["arguments"].values() if isinstance(value, str))]
    thoughts = [message[_REASONING] for message in messages if message.get(_REASONING)]
    return all(map(has, parts)) and (not thoughts or any(map(has, thoughts)))


def _with_reasoning_as_text(chat: Conversation) -> Conversation:
    def moved(message: Message) -> Message:
        others = {key: value for key, value in message.items() if key != _REASONING}
        return others | {"content": _paragraphs(message.get(_REASONING, ""), message["content"])}

    return replace(chat, messages=list(map(moved, chat.messages)))


def _with_tools_as_text(chat: Conversation) -> Conversation:
    if not chat.tools:
        return chat
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools)
    system = {"role": "system", "content": f"You can call these functions:\n{listed}"}
    return Conversation(_merged([system, *chat.messages]))


def _with_calls_as_text(chat: Conversation) -> Conversation:
    """A call becomes the assistant's text, and its result the user's."""

    def spoken(message: Message) -> Message:
        if message["role"] == "tool":
            return {"role": "user", "content": message["content"]}
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": _paragraphs(message["content"], *calls)}

    return replace(chat, messages=_merged(list(map(spoken, chat.messages))))


def _without_system_role(chat: Conversation) -> Conversation:
    messages = [message | {"role": "user"} if message["role"] == "system" else message for message in chat.messages]
    return replace(chat, messages=_merged(messages))


def _merged(messages: list[Message]) -> list[Message]:
    """With neighbours of one role as one message, since some templates insist that roles alternate."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] != "tool":
            merged[-1] = merged[-1] | message | {"content": _paragraphs(merged[-1]["content"], message["content"])}
        else:
            merged.append(message)
    return merged


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
