"""The weights of a checkpoint in Mistral's own format."""

from collections.abc import Iterable

import numpy as np

from gguf_tools.tensors.operations import take
from gguf_tools.tensors.sources import Source

from ..checkpoint.raw import RawTensor
from ..formats.base import Format
from .weights import Taken, Weights


class MistralWeights(Weights):
    """Hands out Q and K in transformers' order, so that families and the layer runner see what they always do.

    Mistral stores side by side the two rows that RoPE turns together, and transformers half a head apart.
    """

    def __init__(self, label: str, tensors: Iterable[RawTensor], source_format: Format, head_size: int) -> None:
        super().__init__(label, tensors, source_format)
        self._head_size = head_size

    def take(self, name: str, shape: tuple[int, ...], *, transposed: bool = False) -> Source:
        """Like `Weights.take`."""
        source = super().take(name, shape, transposed=transposed)
        if name in self.taken and name.endswith((".q_proj.weight", ".k_proj.weight")):
            by_pair = np.arange(shape[0]).reshape(-1, self._head_size // 2, 2)
            source = take(source, -2, by_pair.swapaxes(1, 2).reshape(-1))
            self.taken[name] = Taken(source, transposed)
        return source
