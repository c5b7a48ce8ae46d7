"""Derive Ollama's settings from a file's metadata."""

from dataclasses import dataclass, field
from typing import Any

from ..container.values import Metadata


@dataclass(frozen=True)
class OllamaSettings:
    """What a Modelfile says of a model, beside the paths of its files."""

    template: str | None = None  # in Go's syntax, with any default system prompt in it
    parameters: dict[str, Any] = field(default_factory=dict)  # as in Ollama's `params` file
    parser: str | None = None  # one that is built into Ollama, for calls that its general one cannot read
    unmatched: dict[str, str] = field(default_factory=dict)  # by feature: how Ollama differs from the source


def ollama_settings(metadata: Metadata) -> OllamaSettings:
    """Needs no Ollama. A template that fails gives none, and a sentence in `unmatched`."""
    return OllamaSettings(unmatched={"chat": "No template is derived."})
