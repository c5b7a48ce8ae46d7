"""Multiply by the output head, which can be larger than several layers. So can its logits."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gguf_tools.container import types
from gguf_tools.storage.scratch import Scratch
from gguf_tools.tensors.sources import Source, row_spans

from ..text.chunks import token_spans
from .parameters import read_rows
from .residency import ResidentWeights


@dataclass(frozen=True)
class Head:
    """It is read a few rows at a time, and again in the backward pass."""

    source: Source
    weights: ResidentWeights
    multiply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """All of them at once."""
        logits: torch.Tensor = _TimesHead.apply(hidden.flatten(0, -2), self)  # type: ignore[no-untyped-call]
        return logits.view(*hidden.shape[:-1], -1)

    def logits_in_pieces(self, hidden: torch.Tensor) -> Iterator[torch.Tensor]:
        """Those of one chunk, a few tokens at a time. They wait on disk, so that the head is read only once."""
        tokens = hidden.shape[1]
        pieces = token_spans(tokens, self.source.rows)
        if len(pieces) == 1:
            yield self.logits(hidden)
            return
        size_of = types.F32.bytes_for
        with Scratch(Path(tempfile.gettempdir())) as scratch:
            for _, rows in self.parts():
                scratch.append(self.multiply(hidden[0], rows.T).cpu().numpy())
            for first, last in pieces:
                logits = np.empty((1, last - first, self.source.rows), np.float32)
                for start, stop in row_spans(self.source, types.F32):
                    width = stop - start
                    stored = scratch.read(size_of(start * tokens + first * width), size_of((last - first) * width))
                    logits[0, :, start:stop] = stored.view(np.float32).reshape(-1, width)
                yield torch.from_numpy(logits).to(hidden.device)

    def parts(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Some tokens of the vocabulary, and their rows."""
        for span in row_spans(self.source, types.F32):
            yield slice(*span), self.weights.get((self.source, span), partial(read_rows, self.source, *span))


class _TimesHead(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, head: Head) -> Any:
        context.head = head
        logits = hidden.new_empty(len(hidden), head.source.rows)
        for tokens, rows in head.parts():
            logits[:, tokens] = head.multiply(hidden, rows.T)
        return logits

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return sum(context.head.multiply(gradient[:, tokens], rows) for tokens, rows in context.head.parts()), None
