"""What a GGUF file says of its model, and where a mapped model departs from that."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gguf_tools.container.parts import GgufModel
from gguf_tools.container.values import Metadata
from gguf_tools.runtimes.architectures import architecture_name
from gguf_tools.runtimes.hadamard import read_folding
from gguf_tools.runtimes.hyperparameters import effective_hyperparameters
from gguf_tools.tensors.from_gguf import true_sources
from gguf_tools.tensors.names import KV_SCALE_SUFFIXES, layer_of
from gguf_tools.tensors.sources import Source

from ..mapping.builder import Mapped
from .hadamard import as_if_mapped

# These keys change nothing in the logits of a text, or only repeat what the tensors' shapes show.
_IMMATERIAL = re.compile(
    r"pooling_type|n_deepstack_layers|deepstack_mapping|rope\.section_order|tensor_data_layout"
    r"|(expert_(shared_)?)?feed_forward_length|vocab_size"
)
_ORIGINAL_LENGTH = "rope.scaling.original_context_length"


@dataclass(frozen=True)
class Fault:
    """Something in which a mapped model is not the file's. If that is a value, both are given."""

    text: str
    stated: Any = None
    mapped: Any = None


class Stated:
    """A file's keys as llama.cpp understands them, and its tensors. MTP layers are left out: no text passes them."""

    def __init__(self, file: GgufModel) -> None:
        self.architecture = architecture_name(file.metadata) or ""
        self.keys = effective_hyperparameters(file.metadata)
        self.layers: int = self.keys["block_count"]
        if self.layers > len(file.tensors):
            raise ValueError("block_count is more than the number of tensors")
        self.tensors: dict[str, Source] = {
            name: source
            for name, source in true_sources(file).items()
            if (layer_of(name) or 0) < self.layers and not name.endswith(KV_SCALE_SUFFIXES)
        }
        self.folding = read_folding(file.metadata)
        if self.folding:
            self.tensors = as_if_mapped(self.tensors, self.folding, file.metadata)

    def by_layer(self, key: str) -> list[Any]:
        """A key's value for each layer."""
        value = self.keys[key]
        return value if isinstance(value, list) else [value] * self.layers

    def key_faults(self, metadata: Metadata) -> Iterator[Fault]:
        """The keys in which a mapped model differs."""
        mapped_keys = effective_hyperparameters(metadata)
        for key in sorted(self.keys.keys() | mapped_keys.keys()):
            stated, mapped = self.keys.get(key), mapped_keys.get(key)
            is_unused = key == _ORIGINAL_LENGTH and mapped is None  # by this kind of RoPE
            if not (is_unused or _IMMATERIAL.fullmatch(key) or _are_alike(stated, mapped)):
                text = f"{self.architecture}.{key} is {_shown(stated)}, where {_shown(mapped)} is expected"
                yield Fault(text, stated, mapped)

    def tensor_faults(self, mapped: Mapping[str, Mapped]) -> Iterator[Fault]:
        """The tensors that only one side has, and each axis in which the others differ."""
        yield from (Fault(f"{name} has no place") for name in self.tensors if name not in mapped)
        for name, tensor in mapped.items():
            if name not in self.tensors:
                yield Fault(f"{name} is missing")
                continue
            found, expected = self.tensors[name].shape, tensor.source.shape
            if _squeezed(found) != _squeezed(expected):
                text = f"{name} has the shape {list(found)}, where {list(expected)} is expected"
                pairs = [pair for pair in zip(found[::-1], expected[::-1], strict=False) if pair[0] != pair[1]]
                yield from [Fault(text, *pair) for pair in pairs] or [Fault(text)]


def largest(value: Any) -> Any:
    """A key's value; of one for each layer, the largest."""
    return max(value, default=None) if isinstance(value, list) else value


def _are_alike(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_are_alike, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)
    return bool(first == second)


def _shown(value: Any) -> str:
    return "none" if value is None else f"{value!s:.60}"


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
