"""Find a model's prompt format, by rendering its chat template with marks where the texts go."""

import re
from datetime import datetime
from typing import Any

from gguf import Keys

from gguf_tools.container.values import Metadata, value_at
from gguf_tools.runtimes.jinja.renderer import prompts_of
from gguf_tools.workers.limited import ChildFailure

_SYSTEM, _PROMPT = "{system_prompt}", "{prompt}"
_CHATS = [[("system", _SYSTEM), ("user", _PROMPT)], [("user", _PROMPT)]]
_OTHER_DAY = datetime(1999, 12, 26, 13, 44, 55)  # it differs from the renderer's in every field


def prompt_format_of(metadata: Metadata) -> str | None:
    """An example of a prompt. None, if the chat template fails or leaves the user's text out."""
    chats = [[_message(role, text, in_parts) for role, text in chat] for in_parts in (False, True) for chat in _CHATS]
    template = str(metadata[Keys.Tokenizer.CHAT_TEMPLATE].decode())
    tokens = metadata[Keys.Tokenizer.LIST].decode()
    bos, eos = (_token(metadata, key, tokens) for key in (Keys.Tokenizer.BOS_ID, Keys.Tokenizer.EOS_ID))
    try:
        rendered = prompts_of(template, chats, bos, eos)
        if "strftime_now" in template:
            rendered = list(map(_undated, rendered, prompts_of(template, chats, bos, eos, _OTHER_DAY)))
    except ChildFailure:
        return None
    for with_system, alone in (rendered[:2], rendered[2:]):
        if _PROMPT in alone:
            return with_system if _SYSTEM in with_system else alone
    return None


def _undated(prompt: str, on_another_day: str) -> str:
    """With a mark for the words that differ. Spaces, commas and the like within a date are part of it."""
    words, others = re.split(r"(\w+)", prompt), re.split(r"(\w+)", on_another_day)
    if len(words) != len(others):
        return prompt
    marked = "".join(word if word == other else "\0" for word, other in zip(words, others, strict=True))
    return re.sub(r"\0([-/.,: ]+\0)*", "{date}", marked)


def _message(role: str, text: str, in_parts: bool) -> dict[str, Any]:
    """The templates of vision models may take only a list of parts."""
    return {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}


def _token(metadata: Metadata, key: str, tokens: list[str]) -> str:
    number = value_at(metadata, key, len(tokens))
    return tokens[number] if number < len(tokens) else ""
