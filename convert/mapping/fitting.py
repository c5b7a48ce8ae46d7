"""Find a family that takes the tensors of an unknown model, by their names and shapes. No weight is read."""

import logging
from collections.abc import Iterable
from typing import Any

from gguf_tools.common.errors import Error
from gguf_tools.storage.documents import validated
from gguf_tools.tensors.sources import Source

from ..checkpoint.folder import Folder
from ..checkpoint.names import mtp_names
from ..checkpoint.raw import FLOATS, RawTensor, swap_last_axes
from ..formats.base import Format
from .builder import Model
from .config import Config
from .family import Family
from .settings import unknown_settings
from .weights import Absent, Weights

log = logging.getLogger(__name__)

# Several families may have the same tensors. These are the ones that other models are usually derived from.
_USUAL_FIRST = ("llama", "qwen2", "qwen3", "mistral", "mixtral", "qwen3_moe", "deepseek_v3", "gpt2", "bert")
_TOWERS = r"[^.]*(vision|visual|audio|projector)"


class _Shapes(Weights):
    """Holds each weight that a family asks for against the stored names and shapes, and stops at the first misfit."""

    def restart(self) -> None:
        self._unused = set(self.tensors)

    def take(self, name: str, shape: tuple[int, ...], *, transposed: bool = False) -> Source:
        module = name.removesuffix(".weight")
        parts = self._parameter_parts(name) if module == name else self._parts(f"{module}.")
        if not parts:
            raise Error(f"{name} is missing.")
        stored = self.tensors.get(name)
        wanted = swap_last_axes(shape) if transposed else shape
        if stored and stored.dtype in FLOATS and stored.shape != wanted:  # packed codes have shapes of their own
            raise Error(f"{name} is {stored.description}, not {list(wanted)}.")
        self._unused.difference_update(parts)
        return Absent(origin=name, shape=shape, stored_as="nothing")


def fitting_family(
    families: Iterable[Family], folder: Folder, settings: dict[str, Any], tensors: list[RawTensor]
) -> Family | None:
    """The family that accepts the config `settings` and has a place for exactly these tensors, if there is one.

    Of several, it is the one that knows the most of the config's keys.
    """
    unused = mtp_names([tensor.name for tensor in tensors])
    shapes = _Shapes(folder.label, [tensor for tensor in tensors if tensor.name not in unused], Format({}, {}))
    if shapes.has("lm_head.") and shapes.has("embed_tokens."):  # a tied pair would be compared value by value
        settings = settings | {"tie_word_embeddings": False}
    for family, config in _closest_first(families, settings):
        shapes.restart()
        try:
            for weights in (None, shapes):
                family.build(Model(folder, weights, skips_mtp=True), config)
        except Exception as error:  # a family is not written for other models' configs, so any failure is a misfit
            log.debug("%s does not fit: %s", family.model_type, error)
            continue
        shapes.drop("|".join(filter(None, (_TOWERS, config.other_parts))))
        if not shapes.all_problems():
            return family
    return None


def _closest_first(families: Iterable[Family], settings: dict[str, Any]) -> list[tuple[Family, Config]]:
    """The families that accept the config, each with its reading of it."""
    ranked = []
    for family in families:
        try:
            config = validated(family.config, settings, "config.json")
            ignored = len(unknown_settings(config, settings))
        except Exception as error:
            log.debug("%s refuses the config: %s", family.model_type, error)
            continue
        place = _USUAL_FIRST.index(family.model_type) if family.model_type in _USUAL_FIRST else len(_USUAL_FIRST)
        ranked.append(((ignored, place, family.model_type), family, config))
    return [(family, config) for _, family, config in sorted(ranked, key=lambda entry: entry[0])]
