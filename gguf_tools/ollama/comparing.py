"""Compare a learned layout with its source, on other chats, other texts and another day."""

from datetime import datetime

from .chats import CALLS, Chat, Context, awkward_chat
from .layout import PromptLayout
from .reader import Reader
from .trees import common_start

CHECKING_DATE = datetime(2031, 3, 7, 2, 5, 9)
_SHOWN = 24  # characters on each side of a difference
_SUBJECTS = {
    "chat": "a plain chat",
    "greeting": "a chat that the assistant begins",
    "prefill": "an answer that is to be continued",
    "later_system": "a system message that is not the first message",
    "empty_system": "an empty system message",
    "parallel_calls": "several calls in one message",
    "tool_schemas": "a parameter that is an object",
    "tools": "a chat with tools",
    "thinking": "a chat with thinking",
}


def differences(reader: Reader, layout: PromptLayout, shapes: dict[Context, list[str]]) -> dict[str, str]:
    """For each feature, a sentence on the first chat whose prompts differ. A chat that the source refuses has none."""
    # A chat begins with a call only after Ollama has dropped its oldest messages, which the source never does.
    chats = [awkward_chat(it, context) for context, names in shapes.items() for it in names if it[0] not in CALLS]
    usual_mode = chats[0].context.thinking
    found: dict[str, str] = {}
    for chat in sorted(chats, key=lambda it: len(_features(it, usual_mode))):
        features = _features(chat, usual_mode) or ["chat"]
        if found.keys() & {*features, "chat"}:  # which may explain any difference here
            continue
        expected = reader.source.prompt(chat, CHECKING_DATE)
        if expected and expected != (ours := layout.prompt(reader.scope(chat, CHECKING_DATE))):
            found[features[0]] = _sentence(features[0], ours, expected)
    if "later_system" in found and not reader.system_in_place:
        found["later_system"] = "Ollama adds a later system message to the first. The source drops it or moves it."
    return found


def _sentence(feature: str, ours: str, expected: str) -> str:
    start = max(common_start([ours, expected]) - _SHOWN, 0)
    ours, expected = (text[start : start + 2 * _SHOWN] for text in (ours, expected))
    return f"For {_SUBJECTS[feature]}, Ollama's prompt has {ours!r} where the source's has {expected!r}."


def _features(chat: Chat, usual_mode: str) -> list[str]:
    """What it has that a plain chat lacks. A difference is laid to the first, so the rarest comes first."""
    shape, context = chat.shape, chat.context
    has = {
        "greeting": shape[0] != "U",
        "prefill": shape[-1] in "AT",
        "later_system": "S" in shape,
        "empty_system": context.system == "empty",
        "parallel_calls": "P" in shape,
        "tool_schemas": context.tools == "nested",
        "tools": context.tools != "none" or bool(set(shape) & set(CALLS)),
        "thinking": context.thinking != usual_mode or bool(set(shape) & set("TEF")),
    }
    return [feature for feature, is_there in has.items() if is_there]
