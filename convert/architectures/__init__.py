"""One file for each family of models. Each registers itself with `@family`."""

import importlib
import pkgutil
from functools import cache
from typing import Any

from gguf_tools.common.errors import Error, nearest
from gguf_tools.storage.documents import Document, validated

from ..mapping.family import FAMILIES, Family


class _Identity(Document):
    architectures: list[str] | None = None
    model_type: str | None = None


@cache
def _by_class() -> dict[str, Family]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return {name: family for family in FAMILIES.values() for name in family.classes}


def supported_models() -> list[str]:
    """The model classes that can be converted, as `architectures` in config.json names them."""
    return sorted(_by_class())


def text_model(config: dict[str, Any]) -> dict[str, Any]:
    """The config of a multimodal checkpoint's text model, with what only the outer one says."""
    inner = config.get("text_config")
    if not isinstance(inner, dict):
        return config
    outer = {key: config[key] for key in ("architectures", "eos_token_id", "tie_word_embeddings") if config.get(key)}
    fallback = {key: config[key] for key in ("bos_token_id", "pad_token_id", "tie_word_embeddings") if key in config}
    return fallback | inner | outer


def family_of(config: dict[str, Any], warnings: list[str]) -> Family:
    identity = validated(_Identity, config, "config.json")
    by_class = {name.lower(): family for name, family in _by_class().items()}
    by_type = FAMILIES.get(identity.model_type or "")
    if identity.architectures:
        name = identity.architectures[0]
        if named := by_class.get(name.lower().removeprefix("fsdp")):  # FSDP2 renames the class that it wraps
            return by_type or named  # transformers goes by the type
        raise _unsupported(name, supported_models())
    if not identity.model_type:
        raise Error("config.json has neither architectures nor model_type. Use the one that transformers saved.")
    if not by_type:
        raise _unsupported(identity.model_type, list(FAMILIES))
    warnings.append(f"config.json names no architectures, so its model_type is taken: {by_type.classes[0]}.")
    return by_type


def _unsupported(name: str, known: list[str]) -> Error:
    return Error(
        f"The architecture {name[:200]} is not supported; the nearest is {nearest(name, known)}. "
        "See them all with --print-supported-models."
    )
