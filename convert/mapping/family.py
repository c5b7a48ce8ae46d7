"""Register a family of models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from .builder import Model
from .config import Config

C = TypeVar("C", bound=Config)


@dataclass(frozen=True)
class Family:
    model_type: str
    classes: tuple[str, ...]  # as `architectures` in config.json names them
    config: type[Config]
    build: Callable[[Model, Any], None]


FAMILIES: dict[str, Family] = {}


def family(
    config: type[C], model_type: str, *classes: str
) -> Callable[[Callable[[Model, C], None]], Callable[[Model, C], None]]:
    def register(build: Callable[[Model, C], None]) -> Callable[[Model, C], None]:
        FAMILIES[model_type] = Family(model_type, classes, config, build)
        return build

    return register
