"""How much the model's output minds an error in each matmul's output.

For a small error e, the KL divergence is half the mean of (g · e)², where g is the gradient of the log-probability of
a token that is drawn from the model itself. Taking the elements of e as independent leaves half of |g|² times their
mean square, so one pass back through the model serves every weight.
"""

import logging
from collections import defaultdict
from functools import partial

import torch

from gguf_tools.common.errors import Error

from .moments import Key, Squares
from .prepared import Prepared

logger = logging.getLogger(__name__)

_CHUNKS = 4


class Sensitivity(Squares):
    """Gathers the gradient at each matmul's output, beside the squares of its input. Call `measure` first."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.gradients: dict[Key, float] = defaultdict(float)  # the sum of |g|² over tokens
        self.tokens = 0

    def after(self, name: str, expert: int, outputs: torch.Tensor) -> None:
        """Have the gradient of these outputs added up on the way back."""
        if outputs.requires_grad:
            outputs.register_hook(partial(self._add, (name, expert)))  # type: ignore[no-untyped-call]

    def looked_up(self, name: str, rows: torch.Tensor) -> None:
        """An embedding's rows count as its outputs."""
        self.after(name, 0, rows)

    def divergence(self, key: Key, mean_square: float) -> float:
        """What errors of that mean square in this output add to the KL divergence of each token."""
        return self.gradients[key] * mean_square / (2 * self.tokens)

    def measure(self, prepared: Prepared) -> None:
        """Run a few chunks, spread over the text, forward and back. Raises `Error` for an encoder."""
        if prepared.runner.is_encoder:
            raise Error("This needs a model that predicts tokens, and an encoder does not. Give the types yourself.")
        generator = torch.Generator().manual_seed(0)

        def loss_on_own_samples(logits: torch.Tensor) -> torch.Tensor:
            rows = logits.flatten(0, 1)
            drawn = torch.multinomial(rows.detach().softmax(-1).cpu(), 1, generator=generator)
            return torch.nn.functional.cross_entropy(rows, drawn.flatten().to(rows.device), reduction="sum")

        stride = max(len(prepared.batches) // _CHUNKS, 1)
        batches = prepared.batches[::stride][:_CHUNKS]
        logger.info("Measuring each weight's sensitivity on %d chunks", len(batches))
        for batch in batches:
            self.tokens += batch.numel()
            prepared.runner.backpropagate(batch, self, loss_on_own_samples)

    def _add(self, key: Key, gradient: torch.Tensor) -> None:
        self.gradients[key] += float(gradient.square().sum())
