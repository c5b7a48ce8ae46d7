"""A model's chat template, with the variables that transformers' `apply_chat_template` gives it."""

from datetime import datetime
from typing import Any

from gguf import Keys

from gguf_tools.common.errors import Error
from gguf_tools.container.values import Metadata, value_at
from gguf_tools.runtimes.jinja.renderer import Renderer, TemplateComplaint
from gguf_tools.workers.limited import ChildFailure

from .conversations import Conversation, Message

_KEYS = Keys.Tokenizer
_TOOL_TEMPLATE = _KEYS.CHAT_TEMPLATE_N.format(name="tool_use")
_TOKEN_KEYS = {
    "bos_token": _KEYS.BOS_ID,
    "eos_token": _KEYS.EOS_ID,
    "unk_token": _KEYS.UNK_ID,
    "sep_token": _KEYS.SEP_ID,
    "pad_token": _KEYS.PAD_ID,
}
# Some templates print today's date, which would change the tokens of a run that is resumed the next day.
_FIXED_DATE = datetime(2025, 1, 15)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def has_chat_template(metadata: Metadata) -> bool:
    """Whether the keys hold a default template."""
    return _KEYS.CHAT_TEMPLATE in metadata


class TemplateOverLimit(Error):
    """The template took too long or too much memory, which is no fault of the conversation."""


class ChatTemplate:
    """The templates in a model's GGUF keys, which must have a default one."""

    def __init__(self, metadata: Metadata) -> None:
        self._default: str = metadata[_KEYS.CHAT_TEMPLATE].decode()
        self._for_tools: str = value_at(metadata, _TOOL_TEMPLATE, self._default)
        tokens = metadata[_KEYS.LIST].decode()
        ids = {name: metadata[key].decode() for name, key in _TOKEN_KEYS.items() if key in metadata}
        self._special_tokens = {name: tokens[token] for name, token in ids.items() if token < len(tokens)}
        self._renderer = Renderer()

    def render(self, conversation: Conversation, now: datetime | None = None, **settings: Any) -> str:
        """What `apply_chat_template` gives with these settings, at the time `now` or else on a fixed day.

        Raises `Error` with the template's own complaint, or `TemplateOverLimit`.
        """
        template = self._for_tools if conversation.tools else self._default
        messages = list(map(_with_reasoning_aliased, conversation.messages))
        given = {"messages": messages, "tools": conversation.tools, "documents": None, "add_generation_prompt": False}
        try:
            return self._renderer.render(template, given | self._special_tokens | settings, now or _FIXED_DATE)
        except ChildFailure as failure:
            raise TemplateOverLimit(f"The model's chat template cannot be rendered: {failure}.") from None
        except TemplateComplaint as complaint:
            raise Error(f"The model's chat template fails: {complaint}.") from None


def _with_reasoning_aliased(message: Message) -> Message:
    """Most templates read `reasoning_content`, and gpt-oss's reads `thinking`."""
    found = [message[key] for key in _REASONING_KEYS if message.get(key) is not None]
    return {"thinking": found[0]} | message | {"reasoning_content": found[0]} if found else message
