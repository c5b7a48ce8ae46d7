"""One file for each family of models, imported when a config asks for it.

A file registers its model types with `@family`. Its name must begin each of them, with `_` for `-`, since that is how
it is found. No family imports another: what they share is in `mapping.blocks`.
"""

import importlib
import pkgutil
from functools import cache
from typing import Any

from gguf_tools.common.errors import Error, nearest
from gguf_tools.storage.documents import Document, validated

from ..mapping.family import FAMILIES, FAMILIES_BY_CLASS, Family
from ..mapping.wrappers import WRAPPERS


class _Identity(Document):
    architectures: list[str] | None = None
    model_type: str | None = None


def supported_models() -> list[str]:
    """The model classes that can be converted, as `architectures` in config.json names them."""
    _import_all()
    return sorted({name for family in FAMILIES.values() for name in family.classes} | set(WRAPPERS))


def family_of(config: dict[str, Any], warnings: list[str]) -> Family:
    """The family that converts a text model's config. Raises `Error` if there is none.

    The class, if the config names one, must be known. The model type then decides, as it does in transformers, and the
    class decides only if the type is unknown.
    """
    identity = validated(_Identity, config, "config.json")
    by_type = _family_of_type(identity.model_type or "")
    if identity.architectures:
        name = identity.architectures[0]
        by_class = _family_of_class(name)
        if not by_class:
            raise _unsupported(name, supported_models())
        return by_type or by_class
    if not identity.model_type:
        raise Error("config.json has neither architectures nor model_type. Use the one that transformers saved.")
    if not by_type:
        raise _unsupported(identity.model_type, list(FAMILIES))
    warnings.append(f"config.json names no architectures, so its model_type is taken: {by_type.classes[0]}.")
    return by_type


def module_of(model_type: str) -> str | None:
    """The module that would register a model type: the one with the longest name that begins it."""
    spelling = model_type.replace("-", "_")
    candidates = [module for module in _modules() if spelling.startswith(module)]
    return max(candidates, key=len, default=None)


def _family_of_type(model_type: str) -> Family | None:
    if module := module_of(model_type):
        _import(module)
    if model_type not in FAMILIES:
        _import_all()
    return FAMILIES.get(model_type)


def _family_of_class(name: str) -> Family | None:
    key = name.lower().removeprefix("fsdp")  # FSDP2 renames the class that it wraps
    if key not in FAMILIES_BY_CLASS:
        _import_all()
    return FAMILIES_BY_CLASS.get(key)


@cache
def _modules() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(__path__))


def _import(module: str) -> None:
    importlib.import_module(f"{__name__}.{module}")


def _import_all() -> None:
    for module in _modules():
        _import(module)


def _unsupported(name: str, known: list[str]) -> Error:
    return Error(
        f"The architecture {name[:200]} is not supported; the nearest is {nearest(name, known)}. "
        "See them all with --print-supported-models."
    )
