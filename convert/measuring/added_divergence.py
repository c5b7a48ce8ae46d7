"""Run a few chunks with 4-bit activations in some weights, and see how far that moves the model."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import torch

from gguf_tools.common.steps import log_step
from gguf_tools.storage.scratch import Scratch

from ..running.activation_rounding import ActivationRounding, Matmul
from .prepared import Prepared


class AddedDivergence:
    """Measures against a run with no rounding, whose outputs wait in `scratch`."""

    def __init__(self, prepared: Prepared, matmuls: Mapping[str, Matmul], scratch: Scratch) -> None:
        self._runner, self._matmuls, self._scratch = prepared.runner, matmuls, scratch
        self._batches = prepared.few_batches(others=True)  # not the Fisher's, which ranked the weights
        self._offsets = [scratch.append(piece.numpy()) for piece in self._log_probabilities(None)]

    def of(self, names: Collection[str]) -> float:
        """The mean KL divergence when these weights are W4A4."""
        log_step("Simulating 4-bit activations in %d weights", len(names))
        hook, total = ActivationRounding(self._matmuls[name] for name in names), 0.0
        for found, offset in zip(self._log_probabilities(hook), self._offsets, strict=True):
            expected = torch.tensor(self._scratch.read(offset, found.nbytes).view(np.float32)).view_as(found)
            total += float((expected.exp() * (expected - found)).nansum())  # a token may be barred with -inf
        return total / sum(batch.numel() for batch in self._batches)

    def _log_probabilities(self, hook: ActivationRounding | None) -> Iterator[torch.Tensor]:
        for pieces in self._runner.outputs_in_pieces(self._batches, hook=hook):
            yield from (piece.log_softmax(-1).cpu() for piece in pieces)
