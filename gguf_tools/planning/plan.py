"""A file, decided in full before a byte is written."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Literal

from ..container.header import Header, TensorInfo, alignment_of, padded
from ..container.types import GgmlType
from ..container.values import Metadata
from ..tensors.sources import Source

FILE_TYPE_KEY = "general.file_type"
QUANTIZATION_VERSION_KEY = "general.quantization_version"
QUANTIZATION_VERSION = 2
SCALE_SUFFIXES = (".scale", ".input_scale")
KV_SCALE_SUFFIXES = (".k_scale", ".v_scale")

ALREADY = "it has that type already"

Action = Literal["quantized", "fallback", "kept"]


@dataclass(frozen=True)
class PlannedTensor:
    """Two are equal if they have the same name and bytes."""

    name: str
    source: Source
    type: GgmlType
    action: Action = field(compare=False)
    reason: str = field(compare=False)
    copied: bool  # the source's blocks are written as they are; otherwise its true values are encoded
    importance: Source | None = None  # a row for each of its matrices
    divisors: tuple[float, ...] | None = None  # the new global scale of each matrix
    encoded: Source | None = None  # its blocks, if calibration has made them already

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
    file_type: str | None = None
    warnings: list[str] = field(default_factory=list)
    version: int = 3
    is_mix: bool = False

    @cached_property
    def alignment(self) -> int:
        return alignment_of(self.metadata)

    @cached_property
    def offsets(self) -> list[int]:
        """Where each tensor begins, from the end of the header."""
        return list(accumulate((padded(tensor.size, self.alignment) for tensor in self.tensors), initial=0))[:-1]

    @cached_property
    def encoded_header(self) -> bytes:
        placed = zip(self.tensors, self.offsets, strict=True)
        infos = [TensorInfo(tensor.name, tensor.source.shape, tensor.type, offset) for tensor, offset in placed]
        return Header(self.metadata, infos, self.version).encode()

    @cached_property
    def size(self) -> int:
        return len(self.encoded_header) + sum(padded(tensor.size, self.alignment) for tensor in self.tensors)


def kept(name: str, source: Source, reason: str) -> PlannedTensor:
    assert source.packing
    return PlannedTensor(name, source, source.packing.type, "kept", reason, copied=True)


def planned(name: str, source: Source, kind: GgmlType, reason: str, action: Action = "quantized") -> PlannedTensor:
    if source.packing and source.packing.type == kind and source.packing.scale is None:
        return kept(name, source, ALREADY)
    return PlannedTensor(name, source, kind, action, reason, copied=False)


def commonest_type(tensors: Iterable[PlannedTensor]) -> GgmlType | None:
    """The type that holds the most weights, among those that can name a file."""
    weights: Counter[GgmlType] = Counter()
    for tensor in tensors:
        if tensor.type.file_type is not None:
            weights[tensor.type] += tensor.weights
    return weights.most_common(1)[0][0] if weights else None
