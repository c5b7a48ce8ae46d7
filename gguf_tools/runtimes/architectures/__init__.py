"""One file for each llama.cpp architecture, named after it with `_` for `-`. Each defines `ARCHITECTURE`."""

import importlib
import pkgutil
from functools import cache
from typing import Any

from ...container.values import Metadata
from ..architecture import Architecture

NAME_KEY = "general.architecture"


@cache
def _recorded() -> frozenset[str]:
    return frozenset(module.name for module in pkgutil.iter_modules(__path__))


def architecture_named(name: str | None) -> Architecture:
    """The record of that name, or one with the safe defaults if there is none."""
    module = (name or "").replace("-", "_")
    if module not in _recorded():
        return Architecture()
    record: Architecture = importlib.import_module(f"{__name__}.{module}").ARCHITECTURE
    return record


def architecture_name(metadata: Metadata) -> str | None:
    """The architecture that a file states, if any."""
    value = metadata.get(NAME_KEY)
    return str(value.decode()) if value else None


def architecture_of(metadata: Metadata) -> Architecture:
    """The record of the architecture that a file states."""
    return architecture_named(architecture_name(metadata))


def hyperparameter(metadata: Metadata, key: str) -> Any:
    """The value of a key under the architecture's name, such as `block_count`; None if the file lacks it."""
    value = metadata.get(f"{architecture_name(metadata)}.{key}")
    return value.decode() if value else None
