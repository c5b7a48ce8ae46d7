"""Render a chat template. It comes from the model, so it runs in a sandbox, and through `in_child`."""

import json
import re
from datetime import datetime
from typing import Any

Conversation = list[dict[str, Any]]
BOS, EOS = "<BOS>", "<EOS>"  # they stand for the model's tokens


def render(template: str, conversations: list[Conversation]) -> list[str]:
    """The prompt for each conversation, or a few words on how the template fails on it."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # only the child process needs it

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = json.dumps
    names = {
        "bos_token": BOS,
        "eos_token": EOS,
        "raise_exception": _refuse,
        "strftime_now": datetime(2025, 1, 1).strftime,
    }
    plain = _without_generation_tags(template)
    prompts = []
    for messages in conversations:
        try:
            prompts.append(sandbox.from_string(plain).render(messages=messages, add_generation_prompt=True, **names))
        except Exception as error:
            prompts.append(f"fails with {type(error).__name__}")
    return prompts


def _refuse(message: str) -> None:
    raise ValueError(message)


def _without_generation_tags(template: str) -> str:
    """transformers' own {% generation %} tag marks the assistant's text, and prints nothing."""
    template = re.sub(r"(\{%-?\s*)generation", r"\1if true", template)
    return re.sub(r"(\{%-?\s*)endgeneration", r"\1endif", template)
