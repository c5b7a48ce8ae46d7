"""Register a kind of projector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from gguf_tools.storage.documents import Document

from .builder import Projector

C = TypeVar("C", bound=Document)
Build = Callable[[Projector, Any], None]  # takes an instance of the kind's config


@dataclass(frozen=True)
class ProjectorKind:
    """How to map the towers of one of transformers' multimodal models to libmtmd's keys and tensors."""

    config: type[Document]  # of the whole config.json, with transformers' defaults
    build: Build


KINDS: dict[str, ProjectorKind] = {}  # by model type, of the files that have been imported so far


def projector(config: type[C], *model_types: str) -> Callable[[Callable[[Projector, C], None]], Build]:
    """Mark the function that maps the towers of these model types."""

    def register(build: Callable[[Projector, C], None]) -> Build:
        for model_type in model_types:
            assert model_type not in KINDS, f"{model_type} has two projectors"
            KINDS[model_type] = ProjectorKind(config, build)
        return build

    return register
