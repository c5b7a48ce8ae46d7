"""Render sample chats with a file's Jinja template, as transformers would."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from ..runtimes.jinja.renderer import Renderer, TemplateComplaint
from .chats import Chat
from .forms import ISO_DATE, Form, date_form

# Templates differ in what they call these, and each ignores the names of the others.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_THINKING_FIELDS = ("thinking", "reasoning_content", "reasoning")
_SHORTEST_DATE = 4  # a shorter one cannot be told from other text in a prompt


@dataclass
class SourceTemplate:
    """A Jinja template, and the liberties that we take where it cannot do what Ollama asks."""

    template: str
    tool_template: str  # the one that transformers takes if there are tools
    special_tokens: dict[str, str]
    added_bos: str  # Ollama's tokenizer puts it before the prompt, so the prompt must not begin with it
    content_in_parts: bool = False  # the templates of vision models may take only a list
    system_in_first_message: bool = False
    one_call_a_message: bool = False
    iso_dates: bool = False  # whatever format it asks for
    _renderer: Renderer = field(default_factory=Renderer)

    def prompt(self, chat: Chat, now: datetime) -> str | None:
        """As `whole`, but an answer that ends the chat is left open, which is how Ollama continues one."""
        last, text = chat.messages[-1], self.whole(chat, now)
        if text is None or last["role"] != "assistant":
            return text
        end = text.rfind(kept := last["content"].strip())
        if end < 0:
            return None
        trailing = last["content"][len(last["content"].rstrip()) :]
        endings = (trailing, trailing.rstrip("\n"), "")
        end += len(kept)
        return text[:end] + next(it for it in endings if text.startswith(it, end))

    def whole(self, chat: Chat, now: datetime) -> str | None:
        """With the opening of the next answer, unless an answer ends the chat. None if the template refuses."""
        text = self.with_bos(chat, now)
        return text and text.removeprefix(self.added_bos)

    def with_bos(self, chat: Chat, now: datetime) -> str | None:
        """Raises `ChildFailure` past the sandbox's limits."""
        variables: dict[str, Any] = {**self.special_tokens, "tools": chat.tools or None, "documents": None}
        variables["messages"] = self._messages(chat)
        variables["add_generation_prompt"] = chat.messages[-1]["role"] != "assistant"
        if (mode := chat.context.thinking) != "unset":
            variables |= dict.fromkeys(_THINKING_SWITCHES, mode != "off")
        if mode in ("low", "high"):
            variables["reasoning_effort"] = mode
        if self.iso_dates:
            variables["strftime_now"] = ISO_DATE.apply(now).format  # a function that can be pickled
        try:
            return self._renderer.render(self.tool_template if chat.tools else self.template, variables, now)
        except TemplateComplaint:
            return None

    @cached_property
    def date_forms(self) -> tuple[Form, ...]:
        """Those that it may print, and that Ollama can."""
        patterns = re.findall(r"""strftime_now\(\s*(["'])(.{1,80}?)\1""", self.template + self.tool_template)
        forms = [date_form(it) for _, it in dict.fromkeys(patterns)]
        return (ISO_DATE, *(it for it in forms if it and len(it.apply(datetime(2000, 1, 1))) >= _SHORTEST_DATE))

    def _messages(self, chat: Chat) -> list[dict[str, Any]]:
        messages = [dict(it) for it in chat.messages]
        if self.system_in_first_message and messages[0]["role"] == "system":
            system = messages.pop(0)["content"]
            messages[0]["content"] = (system and system.strip() + "\n\n") + messages[0]["content"].lstrip()
        if self.one_call_a_message:
            messages = [part for message in messages for part in _split_calls(message)]
        for message in messages:
            if "thinking" in message:
                message |= dict.fromkeys(_THINKING_FIELDS, message["thinking"])
            if self.content_in_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        return messages


def _split_calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    if "tool_calls" not in message:
        return [message]
    first, *others = message["tool_calls"]
    return [
        message | {"tool_calls": [first]},
        *({"role": "assistant", "content": "", "tool_calls": [it]} for it in others),
    ]
