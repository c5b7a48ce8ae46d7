"""A file, decided in full before a byte is written."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from ..common.diagnostics import Diagnostic
from ..container.header import Header, TensorInfo, alignment_of, padded
from ..container.types import GgmlType
from ..container.values import Metadata
from ..tensors.names import KV_SCALE_SUFFIXES, SCALE_SUFFIXES
from ..tensors.sources import Source
from .peaks import ScalesOnDemand
from .reasons import Action, Cause, Reason

FILE_TYPE_KEY = "general.file_type"
QUANTIZATION_VERSION_KEY = "general.quantization_version"
QUANTIZATION_VERSION = 2


@dataclass(frozen=True)
class PlannedTensor:
    """One tensor of an output, and how its bytes are made. Two are equal if they have the same name and bytes."""

    name: str
    source: Source
    type: GgmlType
    action: Action = field(compare=False)
    reason: Reason = field(compare=False)
    copied: bool  # the source's blocks are written as they are; otherwise its true values are encoded
    importance: Source | None = None  # a row for each of its matrices
    rotated_block: int = 1  # its columns are rotated in blocks of this size, and `importance` is from before that
    divisors: tuple[float, ...] | ScalesOnDemand | None = None  # the new global scale of each matrix
    input_scales: Source | None = field(default=None, compare=False)  # of each matrix, from calibration
    encoded: Source | None = None  # its blocks, if calibration has made them already
    uses_yaqa: bool = False  # in calibration, its rows make up for each other as GPTQ's columns do

    @property
    def weights(self) -> int:
        """The number of its values."""
        return math.prod(self.source.shape)

    @property
    def size(self) -> int:
        """Its bytes in the output, without padding."""
        return self.type.bytes_for(self.weights)

    @property
    def is_scale(self) -> bool:
        """Whether it only holds the scale of a weight, an input or the KV cache."""
        return self.name.endswith(SCALE_SUFFIXES + KV_SCALE_SUFFIXES)


@dataclass(frozen=True)
class Plan:
    """The keys and tensors of one file, from which its size and every offset follow."""

    metadata: Metadata
    tensors: list[PlannedTensor]
    file_type: str | None = None
    warnings: list[Diagnostic] = field(default_factory=list)
    version: int = 3
    is_mix: bool = False

    @cached_property
    def alignment(self) -> int:
        """Each tensor begins at a multiple of this."""
        return alignment_of(self.metadata)

    @cached_property
    def offsets(self) -> list[int]:
        """Where each tensor begins, from the end of the header."""
        return list(accumulate((padded(tensor.size, self.alignment) for tensor in self.tensors), initial=0))[:-1]

    @property
    def header(self) -> Header:
        """The keys, and the place of each tensor."""
        placed = zip(self.tensors, self.offsets, strict=True)
        infos = [TensorInfo(tensor.name, tensor.source.shape, tensor.type, offset) for tensor, offset in placed]
        return Header(self.metadata, infos, self.version)

    @cached_property
    def encoded_header(self) -> bytes:
        """All the bytes before the first tensor."""
        return self.header.encode()

    @property
    def parameters(self) -> int:
        """The number of its weights, not counting scale tensors."""
        return sum(tensor.weights for tensor in self.tensors if not tensor.is_scale)

    @cached_property
    def size(self) -> int:
        """The bytes of the whole file."""
        return len(self.encoded_header) + sum(padded(tensor.size, self.alignment) for tensor in self.tensors)


@dataclass(frozen=True)
class PlannedModel:
    """One output: its plan as a whole, and that of each of its files."""

    plan: Plan
    parts: dict[Path, Plan]
    path: Path  # as it was asked for; the parts of a split model are named after it


def kept(name: str, source: Source, reason: Reason | None = None) -> PlannedTensor:
    """Plan to copy the blocks of a source that has a packing."""
    assert source.packing
    reason = reason or Reason(Cause.NO_TYPE_ASKED)
    return PlannedTensor(name, source, source.packing.type, Action.KEPT, reason, copied=True)


def planned(
    name: str, source: Source, kind: GgmlType, reason: Reason, action: Action = Action.QUANTIZED
) -> PlannedTensor:
    """Plan to write a source as `kind`: by encoding it, unless it is stored as just that."""
    if source.packing and source.packing.type == kind and source.packing.scale is None:
        return kept(name, source, Reason(Cause.ALREADY))
    return PlannedTensor(name, source, kind, action, reason, copied=False)


def commonest_type(tensors: Iterable[PlannedTensor]) -> GgmlType | None:
    """The type that holds the most weights, among those that can name a file."""
    weights: Counter[GgmlType] = Counter()
    for tensor in tensors:
        if tensor.type.file_type is not None:
            weights[tensor.type] += tensor.weights
    return weights.most_common(1)[0][0] if weights else None


def weight_only_tags(tensors: Iterable[PlannedTensor]) -> dict[str, bool]:
    """The W4A8 tags: for FP4 weights that were not calibrated for them, or are encoded anew."""
    tags = {}
    for tensor in tensors:
        packing = tensor.source.packing
        is_calibrated = tensor.copied and packing is not None and packing.a4
        if tensor.type.is_fp4 and not is_calibrated:
            tags[tensor.name] = False
    return tags
