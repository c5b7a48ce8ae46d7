"""Calibrated weights, whose blocks wait in a scratch file until the output is written."""

from dataclasses import replace

import numpy as np
import torch

from gguf_tools.common.arrays import Bytes
from gguf_tools.container.types import F32, GgmlType
from gguf_tools.planning.plan import PlannedTensor
from gguf_tools.storage.scratch import Scratch
from gguf_tools.tensors.input_transform import InputTransform
from gguf_tools.tensors.sources import Packing, Stored

from ..running.activation_rounding import E2M1_MAX, E4M3_MAX, Matmul
from ..running.sites import Site


class ScratchWeight:
    """A weight that is encoded expert by expert. A single matrix is expert 0."""

    def __init__(self, tensor: PlannedTensor, site: Site, transform: InputTransform | None, scratch: Scratch) -> None:
        self.tensor, self.site, self.transform = tensor, site, transform
        self.experts_left = set(range(site.source.matrices))
        self._scratch, self._offset = scratch, scratch.reserve(tensor.size)
        self._expert_bytes = tensor.size // site.source.matrices
        self._input_peaks = np.zeros(site.source.matrices, np.float32)
        self._input_scales_at = scratch.reserve(self._input_peaks.nbytes) if tensor.input_scales else None

    def observe(self, expert: int, inputs: torch.Tensor) -> None:
        """Note the largest of these inputs, which are as transformers has them."""
        seen = Matmul(self.site, None, self.transform).as_in_the_file(inputs[..., self.site.columns], expert)
        self._input_peaks[expert] = max(self._input_peaks[expert], float(seen.abs().max()))

    def divisor(self, expert: int) -> np.float32:
        """The global scale, which is stored beside the blocks."""
        return np.float32(self.tensor.divisors[expert] if self.tensor.divisors else 1)

    def write(self, expert: int, first_row: int, blocks: Bytes) -> None:
        """Store some rows of one expert."""
        self._scratch.write(self._offset + expert * self._expert_bytes + first_row * blocks.shape[1], blocks)

    def complete(self, expert: int) -> None:
        """Once all its rows are written, store an expert's input scale: ModelOpt's, or 1 if no token came."""
        if self._input_scales_at is not None:
            scale = np.array([self._input_peaks[expert] / (E2M1_MAX * E4M3_MAX) or 1], np.float32)
            self._scratch.write(self._input_scales_at + expert * scale.nbytes, scale)
        self.experts_left.remove(expert)

    def finished(self) -> PlannedTensor:
        """The tensor, to be copied from the scratch file."""
        tensor, at = self.tensor, self._input_scales_at
        input_scales = None if at is None else self._stored(F32, self._input_peaks.shape, at)
        blocks = self._stored(tensor.type, tensor.source.shape, self._offset)
        return replace(tensor, encoded=blocks, input_scales=input_scales)

    def _stored(self, kind: GgmlType, shape: tuple[int, ...], offset: int) -> Stored:
        return Stored(
            origin=self.tensor.name,
            shape=shape,
            stored_as=kind.name,
            packing=Packing(kind),
            storage=self._scratch,
            offset=offset,
        )
