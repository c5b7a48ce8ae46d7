"""The guard: a tensor that changes nothing in a recent llama.cpp, and that an older one does not know.

llama.cpp passes over keys that it does not know, but refuses a file with a tensor left over. The guard is a scale of 1
for one layer's cached keys. A checkpoint's own cache scales come in pairs, so one that stands alone is the guard.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from ..container.types import F32
from ..tensors.names import KV_SCALE_SUFFIXES, layer_of
from ..tensors.sources import Source

SomeSource = TypeVar("SomeSource", bound=Source)
_SUFFIX = ".attn_k.k_scale"


def guard_name(tensors: Iterable[str]) -> str | None:
    """The guard for a file with these tensors, in its first layer; None if it has no layers."""
    layers = {layer for name in tensors if (layer := layer_of(name)) is not None}
    return f"blk.{min(layers)}{_SUFFIX}" if layers else None


def guard_among(tensors: Iterable[str]) -> str | None:
    """The tensor that is the guard by its name, if any is."""
    scales = [name for name in tensors if name.endswith(KV_SCALE_SUFFIXES)]
    return scales[0] if len(scales) == 1 and scales[0].endswith(_SUFFIX) else None


def without_guard(sources: Mapping[str, SomeSource]) -> dict[str, SomeSource]:
    """The tensors of a file but for its guard. A scale with any other value than 1 is no guard."""
    guard = guard_among(sources)
    return {name: source for name, source in sources.items() if not (name == guard and _is_one(source))}


def _is_one(source: Source) -> bool:
    is_one_float = source.shape == (1,) and source.packing is not None and source.packing.type == F32
    return is_one_float and source.floats(0, 1).item() == 1
