"""Register a family of models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from gguf_tools.common.errors import Error

from .builder import Model
from .config import Config

C = TypeVar("C", bound=Config)
Build = Callable[[Model, Any], None]  # takes an instance of the family's config


@dataclass(frozen=True)
class Family:
    """One of transformers' model types, and how to map it to llama.cpp's keys and tensors."""

    model_type: str
    classes: tuple[str, ...]  # as `architectures` in config.json names them
    config: type[Config]
    build: Build


# Both hold only the families whose files have been imported so far.
FAMILIES: dict[str, Family] = {}  # by model type
FAMILIES_BY_CLASS: dict[str, Family] = {}  # by class name, in lower case


def family(config: type[C], model_type: str, *classes: str) -> Callable[[Callable[[Model, C], None]], Build]:
    """Mark the function that maps `model_type`. Raises `Error` if the type or a class is already registered."""

    def register(build: Callable[[Model, C], None]) -> Build:
        _register(Family(model_type, classes, config, build))
        return build

    return register


def _register(new: Family) -> None:
    if new.model_type in FAMILIES:
        raise Error(f"The model type {new.model_type} is registered twice. Remove one of the two families.")
    for name in new.classes:
        if owner := FAMILIES_BY_CLASS.get(name.lower()):
            raise Error(
                f"The class {name} is registered twice, for {owner.model_type} and for {new.model_type}. "
                "Remove it from one of them."
            )
    FAMILIES[new.model_type] = new
    for name in new.classes:
        FAMILIES_BY_CLASS[name.lower()] = new
