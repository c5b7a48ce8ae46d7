"""How much the model's output minds an error in each matmul's output.

For a small error e, the KL divergence is half the mean of (g · e)², where g is the gradient of the log-probability of
a token that is drawn from the model itself. Taking the elements of e as independent leaves half of |g|² times their
mean square, so one pass back through the model serves every weight.
"""

import logging
from collections import Counter, defaultdict
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from gguf_tools.common.errors import Error
from gguf_tools.storage.scratch import Scratch

from ..running.bookmark import Bookmark
from .moments import Key, Squares
from .prepared import Prepared

logger = logging.getLogger(__name__)

_CHUNKS = 4


class Sensitivity(Squares):
    """Gathers the gradient at each matmul's output, beside the squares of its input. Call `measure` first.

    The sums of squares wait in `scratch`, since there is one for every expert of every layer.
    """

    def __init__(self, dtype: torch.dtype, scratch: Scratch) -> None:
        super().__init__(dtype)
        self._scratch = scratch
        self._places: dict[Key, tuple[int, int]] = {}  # the offset and the size of each sum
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

    def sums_of(self, key: Key) -> NDArray[np.float64]:
        """The sum of squares of each input column of a matmul that saw some tokens."""
        return self._scratch.read(*self._places[key]).view(np.float64)

    def measure(self, prepared: Prepared, bookmark: Bookmark | None = None) -> None:
        """Run a few chunks, spread over the text, forward and back. Raises `Error` for an encoder.

        With a `bookmark`, the chunks that an earlier run finished are not run again.
        """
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
        done = bookmark.done if bookmark else 0
        if bookmark and done:
            logger.info("Resuming after chunk %d", done)
            self.tokens, counts, gradients, self._places, self._scratch.size, random_state = bookmark.notes
            self.counts, self.gradients = Counter(counts), defaultdict(float, gradients)
            generator.set_state(random_state)
        for number, batch in enumerate(batches[done:], done + 1):
            self.tokens += batch.numel()
            prepared.runner.backpropagate(batch, self, loss_on_own_samples)
            if bookmark:
                self._scratch.sync()
                gathered = self.tokens, dict(self.counts), dict(self.gradients), self._places, self._scratch.size
                bookmark.advance(number, (*gathered, generator.get_state()), [])

    def _add_sums(self, key: Key, sums: torch.Tensor) -> None:
        total = sums.cpu().numpy().astype(np.float64) + (self.sums_of(key) if key in self._places else 0)
        self._places[key] = self._scratch.append(total), total.nbytes  # a bookmark may still point at the old one

    def _add(self, key: Key, gradient: torch.Tensor) -> None:
        self.gradients[key] += float(gradient.square().sum())
