"""A file, decided in full before a byte is written."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from .container import types
from .container.header import Header, TensorInfo, alignment_of, padded
from .container.types import GgmlType
from .container.values import Metadata
from .sources import Source

FILE_TYPE_KEY = "general.file_type"
QUANTIZATION_VERSION_KEY = "general.quantization_version"
QUANTIZATION_VERSION = 2
SCALE_SUFFIXES = (".scale", ".input_scale")
KV_SCALE_SUFFIXES = (".k_scale", ".v_scale")

Action = Literal["quantized", "fallback", "kept"]


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    source: Source
    type: GgmlType
    action: Action
    reason: str
    copied: bool  # the source's blocks are written as they are; otherwise its true values are encoded

    @property
    def weights(self) -> int:
        return math.prod(self.source.shape)

    @property
    def size(self) -> int:
        return self.type.bytes_for(self.weights)

    @property
    def is_scale(self) -> bool:
        return self.name.endswith(SCALE_SUFFIXES + KV_SCALE_SUFFIXES)


@dataclass(frozen=True)
class Plan:
    metadata: Metadata
    tensors: list[PlannedTensor]
    file_type: GgmlType | None
    warnings: list[str] = field(default_factory=list)
    version: int = 3

    @cached_property
    def alignment(self) -> int:
        return alignment_of(self.metadata)

    @cached_property
    def encoded_header(self) -> bytes:
        infos, offset = [], 0
        for tensor in self.tensors:
            infos.append(TensorInfo(tensor.name, tensor.source.shape, tensor.type, offset))
            offset += padded(tensor.size, self.alignment)
        return Header(self.metadata, infos, self.version).encode()

    @cached_property
    def size(self) -> int:
        return len(self.encoded_header) + sum(padded(tensor.size, self.alignment) for tensor in self.tensors)


def kept(name: str, source: Source, reason: str) -> PlannedTensor:
    assert source.packing
    return PlannedTensor(name, source, source.packing.type, "kept", reason, copied=True)


def encoded(name: str, source: Source, wanted: GgmlType, reason: str) -> PlannedTensor | None:
    """Plan a tensor as `wanted`, or as Q8_0 if its rows are too short for that. None if neither divides its rows."""
    length = source.row_length
    kind = next((kind for kind in (wanted, types.Q8_0) if length % kind.block == 0), None)
    if kind is None:
        return None
    if kind != wanted:
        reason = f"{wanted.name} blocks of {wanted.block} do not divide rows of {length}"
    if source.packing and source.packing.type == kind and source.packing.scale is None:
        return kept(name, source, f"already {kind.name}" if kind == wanted else reason)
    return PlannedTensor(name, source, kind, "quantized" if kind == wanted else "fallback", reason, copied=False)


def misfit_reason(source: Source) -> str:
    return f"blocks of {types.Q8_0.block} do not divide rows of {source.row_length}"


def commonest_type(tensors: Iterable[PlannedTensor]) -> GgmlType | None:
    """The type that holds the most weights, among those that can name a file."""
    weights: Counter[GgmlType] = Counter()
    for tensor in tensors:
        if tensor.type.file_type is not None:
            weights[tensor.type] += tensor.weights
    return weights.most_common(1)[0][0] if weights else None
