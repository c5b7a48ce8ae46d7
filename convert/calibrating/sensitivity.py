"""How much the model's output minds an error in each matmul's output.

For a small error e, the KL divergence is half the mean of (g · e)², where g is the gradient of the log-probability of
a token that is drawn from the model itself. Taking the elements of e as independent leaves half of |g|² times their
mean square, so one pass back through the model serves every weight.
"""

from collections import defaultdict
from functools import partial

import torch

from gguf_tools.common.errors import Error

from .moments import Key, Squares
from .prepared import Prepared

_CHUNKS = 4


class Sensitivity(Squares):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.gradients: dict[Key, float] = defaultdict(float)  # the sum of |g|² over tokens
        self.tokens = 0

    def after(self, name: str, expert: int, outputs: torch.Tensor) -> None:
        if outputs.requires_grad:
            outputs.register_hook(partial(self._add, (name, expert)))  # type: ignore[no-untyped-call]

    def looked_up(self, name: str, rows: torch.Tensor) -> None:
        self.after(name, 0, rows)

    def divergence(self, key: Key, mean_square: float) -> float:
        """What errors of that mean square in this output add to the KL divergence of each token."""
        return self.gradients[key] * mean_square / (2 * self.tokens)

    def measure(self, prepared: Prepared) -> None:
        if prepared.runner.is_encoder:
            raise Error("This needs a model that predicts tokens, and an encoder does not. Give the types yourself.")
        generator = torch.Generator().manual_seed(0)

        def surprise(logits: torch.Tensor) -> torch.Tensor:
            rows = logits.flatten(0, 1)
            drawn = torch.multinomial(rows.detach().softmax(-1).cpu(), 1, generator=generator)
            return torch.nn.functional.cross_entropy(rows, drawn.flatten().to(rows.device), reduction="sum")

        for batch in prepared.batches[:: max(len(prepared.batches) // _CHUNKS, 1)][:_CHUNKS]:
            self.tokens += batch.numel()
            prepared.runner.backpropagate(batch, self, surprise)

    def _add(self, key: Key, gradient: torch.Tensor) -> None:
        self.gradients[key] += float(gradient.square().sum())
