"""What Mamba and delta-net layers share."""

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.tensors.operations import apply, reshape
from gguf_tools.tensors.sources import Source

from ..builder import Scope


def convolution(block: Scope, channels: int, kernel: int) -> Source:
    return reshape(block.read("conv1d.weight", channels, 1, kernel), (channels, kernel))


def decay(block: Scope, heads: int) -> Source:
    return apply(block.read("A_log", heads), _negative_exp)


def _negative_exp(values: Floats) -> Floats:
    # In float64, so that the rounded result is the same whichever exp the CPU has.
    return np.asarray(-np.exp(values.astype(np.float64)), np.float32)
