"""Run the source again with the inputs of its matmuls disturbed, and see how far that moves it."""

import math

import numpy as np
import torch

from ..running.hooks import ForwardHook
from ..running.runner import LayerRunner
from .measures import log_softmax
from .recorded import compared
from .reference import SourceReference


def divergence_under(hook: ForwardHook, reference: SourceReference, runner: LayerRunner | None = None) -> float:
    """The mean KL divergence from the reference when `hook` changes the inputs. The source must be a checkpoint.

    `runner` is run in place of the source.
    """
    assert reference.prepared
    outputs = (runner or reference.prepared.runner).outputs_in_pieces(reference.prepared.batches, hook=hook)
    measures: list[np.ndarray] = []
    for pieces, path, chunk in zip(outputs, reference.outputs, reference.chunks, strict=True):
        measures += compared(path, (log_softmax(piece[0].cpu().numpy()) for piece in pieces), chunk)
    return float(np.concatenate(measures)[:, 0].mean())


class Noise(ForwardHook):
    """Moves each output as much as random errors in the weights would, of that mean squared relative size."""

    def __init__(self, squared_error: float) -> None:
        self._size = math.sqrt(squared_error)
        self._generator = torch.Generator().manual_seed(0)

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        """Add noise in proportion to each token's RMS."""
        noise = torch.randn(inputs.shape, generator=self._generator).to(inputs.device)
        return inputs + noise * inputs.square().mean(-1, keepdim=True).sqrt() * self._size

    def looked_up(self, name: str, rows: torch.Tensor) -> None:
        """Add the same kind of noise to an embedding's rows, in place."""
        rows.copy_(self.before(name, 0, rows))
