"""The chats on which prompts are compared, and the prompts that transformers makes of them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from gguf_tools.common.errors import Error
from gguf_tools.container.values import Metadata

from ...reports import Behaviour
from ...templates.chat_template import ChatTemplate
from ...templates.conversations import Conversation, Message
from ...tokenizer.sample_chats import CONVERSATIONS

_TOOL_NAME, _CALL_ID, _RESULT = "get_weather", "a1b2c3d4e", "It is 18 degrees in Zürich."  # Mistral's ids have 9 signs
_CITY = {"type": "string", "description": "The name of the city."}
_PARAMETERS = {"type": "object", "properties": {"city": _CITY}, "required": ["city"]}
_FUNCTION = {"name": _TOOL_NAME, "description": "Tell the weather in a city.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_ASKING = {"role": "user", "content": "How warm is it in Zürich?"}
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": _TOOL_NAME, "arguments": {"city": "Zürich"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_ANSWERING = {"role": "tool", "tool_call_id": _CALL_ID, "name": _TOOL_NAME, "content": _RESULT}
_THOUGHT = "Short waves scatter most."
_QUESTION, _REPLY, _NEXT_QUESTION = CONVERSATIONS[0]
_THINKING = _REPLY | {"reasoning_content": _THOUGHT}
# A recent llama-server's default, in each template's words.
_KEEPING_THOUGHTS = {
    "preserve_thinking": True,
    **dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), False),
}


@dataclass(frozen=True)
class ChatCase:
    """A chat, and whether thinking is asked for."""

    label: str  # it follows "the prompt of"
    chat: Conversation
    think: bool | None = None


def thinking_variables(think: bool | None) -> dict[str, bool]:
    """Templates know the switch by one of two names."""
    return {} if think is None else {"enable_thinking": think, "thinking": think}


def asking(question: str) -> ChatCase:
    """A chat of one question."""
    return ChatCase("a question", Conversation([{"role": "user", "content": question}]))


class Prompts:
    """A model's template, as transformers renders it."""

    def __init__(self, metadata: Metadata) -> None:
        self._template, self._takes_parts = ChatTemplate(metadata), False
        if _QUESTION["content"] not in self.text(asking(_QUESTION["content"])):
            self._takes_parts = True  # as many multimodal models' templates do, and nothing else

    def text(self, case: ChatCase, *, is_finished: bool = False, now: datetime | None = None, **more: Any) -> str:
        """The prompt for the next turn, or if the chat `is_finished` all of it. Empty if the template refuses it."""
        messages = list(map(_in_parts, case.chat.messages)) if self._takes_parts else case.chat.messages
        settings = thinking_variables(case.think) | more | {"add_generation_prompt": not is_finished}
        try:
            return self._template.render(replace(case.chat, messages=messages), now=now, **settings)
        except Error:
            return ""

    def right_ones(self, case: ChatCase, *times: datetime) -> Iterator[str]:
        """transformers' own prompt first. The others are with the template's settings that a runtime may choose."""
        switches = (None, True, False) if case.think is None else (case.think,)
        for now, think in itertools.product(times, switches):
            date: dict[str, Any] = {"date_string": f"{now:%d %b %Y}"}
            for settings in ({}, date, date | _KEEPING_THOUGHTS):
                if text := self.text(replace(case, think=think), now=now, **settings):
                    yield text

    def cases(self) -> dict[Behaviour, list[ChatCase]]:
        """Those that the template renders, for each feature that it has."""
        turns, with_system = map(Conversation, CONVERSATIONS)
        question = asking(_QUESTION["content"])
        chats = [question, ChatCase("several turns", turns), ChatCase("a chat with a system message", with_system)]
        offer = ChatCase("a chat with tools", Conversation([_ASKING], _TOOLS))
        call = ChatCase("a tool's call and its result", Conversation([_ASKING, _CALLING, _ANSWERING], _TOOLS))
        found: dict[Behaviour, list[ChatCase]] = {
            "chat": [it for it in chats if _QUESTION["content"] in self.text(it)],
            "tools": [it for it, sign in ((offer, _TOOL_NAME), (call, _RESULT)) if sign in self.text(it)],
            "thinking": list(self._thinking(question)),
        }
        if offer not in found["tools"]:  # a template that prints any role would show a result too
            found["tools"] = []
        return {behaviour: cases for behaviour, cases in found.items() if cases or behaviour == "chat"}

    def _thinking(self, question: ChatCase) -> Iterator[ChatCase]:
        on, off = ChatCase("thinking", question.chat, True), ChatCase("no thinking", question.chat, False)
        has_switch = self.text(on) != self.text(off)
        if has_switch:
            yield from filter(self.text, (on, off))
        if has_switch or _THOUGHT in self.text(ChatCase("", Conversation([_QUESTION, _THINKING])), is_finished=True):
            later = ChatCase("a chat with earlier thoughts", Conversation([_QUESTION, _THINKING, _NEXT_QUESTION]))
            yield from filter(self.text, [later])


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
