"""One file for each kind of vision or audio tower, imported when a checkpoint asks for it.

A file registers the model types of the multimodal models that it maps with `@projector`. They are found by searching
the files, so each must stand whole and in quotes. No file imports another: what they share is in `mapping.towers`.
"""

import importlib
from pathlib import Path
from typing import Any

from ..mapping.towers.kind import KINDS, ProjectorKind


def kind_of(config: dict[str, Any]) -> ProjectorKind | None:
    """The kind of projector that a whole config.json describes; None if we write none for it."""
    model_type = str(config.get("model_type"))
    if model_type not in KINDS:
        for path in _files():
            if f'"{model_type}"' in path.read_text(encoding="utf-8"):
                importlib.import_module(f"{__name__}.{path.stem}")
    return KINDS.get(model_type)


def all_kinds() -> dict[str, ProjectorKind]:
    """Every kind, by model type."""
    for path in _files():
        importlib.import_module(f"{__name__}.{path.stem}")
    return dict(sorted(KINDS.items()))


def _files() -> list[Path]:
    return sorted(Path(__file__).parent.glob("[!_]*.py"))
