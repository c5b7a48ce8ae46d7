"""The modules of the checkpoint that each GGUF weight is made of."""

from collections.abc import Container
from typing import TYPE_CHECKING

from gguf_tools.common.extras import require_extra
from gguf_tools.container.parts import GgufModel
from gguf_tools.tensors.lineage import origins_of
from gguf_tools.tensors.names import renumbered

from ..checkpoint.names import prefix_of
from ..opening.source import OpenedModel

if TYPE_CHECKING:  # gguf-requant does not wait for the families' imports
    from ..opening.mapped import MappedModel


def mapped_model(model: OpenedModel, gguf: GgufModel | None) -> "MappedModel | None":
    """The text model under its checkpoint's names, which are found again for a GGUF file. Raises `Error` if not."""
    if gguf is None:
        return model.mapped
    require_extra("torch", "torch", "transformers", "tokenizers", "greenlet")
    from ..rebuilding.model import rebuilt_model

    return rebuilt_model(gguf)


def modules_by_weight(mapped: "MappedModel", pruned_layers: tuple[int, ...] = ()) -> dict[str, list[str]]:
    """Their names as the checkpoint spells them. It has every matrix, and so routers too."""
    names = {}
    for name, taken in mapped.source.taken.items():
        if len(taken.source.shape) > 1:
            is_rebuilt = taken.source.origin in mapped.tensors  # then only transformers' usual prefix is known
            prefix = "model." if is_rebuilt and name != "lm_head.weight" else prefix_of(taken.source.origin)
            names[taken.source] = prefix + name.removesuffix(".weight")
    found = {
        name: list(dict.fromkeys(names[it] for it in origins_of(tensor.source, names) if it in names))
        for name, tensor in mapped.tensors.items()
    }
    return renumbered({name: modules for name, modules in found.items() if modules}, pruned_layers)


def sharing_modules(mapped: "MappedModel", weights: Container[str]) -> list[list[str]]:
    """Each set of these weights that are cut from the same modules, as gate and up are from fused experts."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, modules in modules_by_weight(mapped).items():
        if name in weights:
            groups.setdefault(tuple(modules), []).append(name)
    return [group for group in groups.values() if len(group) > 1]
