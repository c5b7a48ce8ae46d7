"""Compare a learned layout with its source, on other chats, other texts and another day."""

import os
from datetime import datetime

from .chats import CALLS, Chat, Context, awkward_chat
from .layout import Layout
from .reader import Reader

CHECKING_DATE = datetime(2031, 3, 7, 2, 5, 9)
_SHOWN = 24  # characters on each side of a difference
_SUBJECTS = {
    "chat": "a plain chat",
    "greeting": "a chat that the assistant begins",
    "prefill": "an answer that is to be continued",
    "system": "an empty or a later system message",
    "thinking": "a chat with thinking",
    "tools": "a chat with tools",
    "parallel_calls": "several calls in one message",
    "tool_schemas": "a parameter that is an object",
}


def differences(reader: Reader, layout: Layout, shapes: dict[Context, list[str]]) -> dict[str, str]:
    """For each feature, a sentence on the first chat whose prompts differ. A chat that the source refuses has none."""
    chats = [awkward_chat(shape, context) for context, names in shapes.items() for shape in names]
    usual_mode = chats[0].context.thinking
    found: dict[str, str] = {}
    for chat in sorted(chats, key=lambda it: len(_features(it, usual_mode))):
        features = _features(chat, usual_mode) or ["chat"]
        if found.keys() & features:  # which may explain any difference here
            continue
        expected = reader.source.prompt(chat, CHECKING_DATE)
        if expected and expected != (ours := layout.prompt(reader.scope(chat, CHECKING_DATE))):
            start = max(len(os.path.commonprefix([ours, expected])) - _SHOWN, 0)
            ours, expected = (text[start : start + 2 * _SHOWN] for text in (ours, expected))
            sentence = (
                f"For {_SUBJECTS[features[0]]}, Ollama's prompt has {ours!r} where the source's has {expected!r}."
            )
            found[features[0]] = sentence
    return found


def _features(chat: Chat, usual_mode: str) -> list[str]:
    """What it has that a plain chat lacks. A difference is laid to the first, so the rarest comes first."""
    shape, context = chat.shape, chat.context
    has = {
        "greeting": shape[0] != "U",
        "prefill": shape[-1] in "AT",
        "system": "S" in shape or context.system == "empty",
        "parallel_calls": "P" in shape,
        "tool_schemas": context.tools == "nested",
        "tools": context.tools != "none" or bool(set(shape) & set(CALLS)),
        "thinking": context.thinking != usual_mode or bool(set(shape) & set("TEF")),
    }
    return [feature for feature, is_there in has.items() if is_there]
