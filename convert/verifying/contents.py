"""The tensors of a file or of a source, in one form: each weight with its scales and its tag attached."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from gguf_tools.codecs.coding import can_decode
from gguf_tools.common.arrays import Floats
from gguf_tools.common.errors import Error
from gguf_tools.container.parts import GgufModel
from gguf_tools.container.types import GgmlType
from gguf_tools.runtimes.guard import without_guard
from gguf_tools.runtimes.precision import read_tags
from gguf_tools.tensors.from_gguf import sources_of
from gguf_tools.tensors.names import scale_name
from gguf_tools.tensors.sources import Source


@dataclass(frozen=True)
class Tensor:
    """The values that llama.cpp computes with are those of `source`, each matrix times its `scale`."""

    source: Source
    scale: Floats | None = None  # from a `.scale` tensor
    input_scale: Floats | None = None
    a4: bool = True  # whether its matmul may use 4-bit activations
    has_tag: bool = False  # the file lists it, so that `a4` is no mere default

    @property
    def type(self) -> GgmlType | None:
        """The ggml type that holds it exactly, if any does."""
        return self.source.packing.type if self.source.packing else None

    def floats(self, start: int, stop: int) -> Floats:
        """The true values of rows."""
        values = self.source.floats(start, stop)
        return values if self.scale is None else self.source.times(values, tuple(self.scale.tolist()), start)

    def global_scale(self) -> Floats:
        """For each matrix, all that its blocks are multiplied by."""
        scale = np.ones(self.source.matrices, np.float32)
        if self.source.packing and self.source.packing.scale:
            scale *= np.array(self.source.packing.scale, np.float32)
        return scale if self.scale is None else scale * self.scale


def contents_of_source(sources: Mapping[str, Source]) -> dict[str, Tensor]:
    """From the tensors that a checkpoint is mapped to, whose packings hold their scales."""
    tensors = {}
    for name, source in sources.items():
        packing = source.packing
        input_scale = np.array(packing.input_scale, np.float32) if packing and packing.input_scale else None
        tensors[name] = Tensor(source, input_scale=input_scale, a4=packing.a4 if packing else True)
    return _with_scales(tensors)


def contents_of_file(model: GgufModel) -> dict[str, Tensor]:
    """From a GGUF file. A scale that fits no weight stays a tensor of its own."""
    tags = {}
    with contextlib.suppress(Error):  # gguf-check reports malformed tags
        tags = read_tags(model.metadata)
    sources = without_guard(sources_of(*model.parts))
    return _with_scales(
        {name: Tensor(source, a4=tags.get(name, True), has_tag=name in tags) for name, source in sources.items()}
    )


def _with_scales(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for name in [name for name in tensors if name.endswith(".weight")]:
        weight = tensors[name]
        if (scale := _popped(tensors, scale_name(name), weight.source)) is not None:
            weight = replace(weight, scale=scale)
        if (input_scale := _popped(tensors, scale_name(name, ".input_scale"), weight.source)) is not None:
            weight = replace(weight, input_scale=input_scale)
        tensors[name] = weight
    return tensors


def _popped(tensors: dict[str, Tensor], name: str, weight: Source) -> Floats | None:
    """Take a scale out of `tensors`, if it has one number for each matrix of its weight."""
    scale = tensors.get(name)
    if scale is None or not weight.rows or math.prod(scale.source.shape) != weight.matrices:
        return None
    if scale.type and not can_decode(scale.type):
        return None
    del tensors[name]
    return scale.floats(0, scale.source.rows).reshape(-1)
