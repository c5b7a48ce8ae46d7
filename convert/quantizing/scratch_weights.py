"""Calibrated weights, whose blocks wait in a scratch file until the output is written."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gguf_tools.common.arrays import Bytes
from gguf_tools.planning.plan import PlannedTensor
from gguf_tools.storage.scratch import Scratch
from gguf_tools.tensors.input_transform import InputTransform
from gguf_tools.tensors.sources import Packing, Stored

from ..running.sites import Site


class ScratchWeight:
    """A weight that is encoded expert by expert. A single matrix is expert 0."""

    def __init__(self, tensor: PlannedTensor, site: Site, transform: InputTransform | None, scratch: Scratch) -> None:
        self.tensor, self.site, self.transform = tensor, site, transform
        self.experts_left = set(range(site.source.matrices))
        self._scratch, self._offset = scratch, scratch.reserve(tensor.size)
        self._expert_bytes = tensor.size // site.source.matrices

    def divisor(self, expert: int) -> np.float32:
        """The global scale, which is stored beside the blocks."""
        return np.float32(self.tensor.divisors[expert] if self.tensor.divisors else 1)

    def write(self, expert: int, pieces: Iterable[Bytes]) -> None:
        """Store all the blocks of one expert."""
        offset = self._offset + expert * self._expert_bytes
        for blocks in pieces:
            self._scratch.write(offset, blocks)
            offset += blocks.nbytes
        self.experts_left.remove(expert)

    def finished(self) -> PlannedTensor:
        """The tensor, to be copied from the scratch file."""
        stored = Stored(
            origin=self.tensor.name,
            shape=self.tensor.source.shape,
            stored_as=self.tensor.type.name,
            packing=Packing(self.tensor.type),
            storage=self._scratch,
            offset=self._offset,
        )
        return replace(self.tensor, encoded=stored)
