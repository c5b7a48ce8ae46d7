"""What llama.cpp's rounding of a matmul's inputs adds to the divergence.

On a CPU it rounds them to 8 bits: to Q8_K, with one scale for 256 values, if the weight's type has blocks of 256, and
else to Q8_0 or Q8_1, with one for 32. An outlier coarsens its whole block, which can cost more than all of Q6_K's own
error. GPU back ends round no more coarsely.
"""

from collections.abc import Sequence

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.container import types
from gguf_tools.container.types import GgmlType
from gguf_tools.tensors.input_transform import InputTransform

from ..measuring.fisher import Fisher
from ..running.sites import Site

_TOP = 127


def input_rounding_divergences(
    kinds: Sequence[GgmlType], fisher: Fisher, site: Site, transform: InputTransform | None
) -> list[float]:
    """The KL divergence for each of these quantized types of the weight."""
    blocks = [types.Q8_K.block if kind.block == types.Q8_K.block else types.Q8_0.block for kind in kinds]
    divergences = dict.fromkeys(blocks, 0.0)
    for expert in range(site.source.matrices):
        if sample := fisher.sampled_inputs((site.parameter, expert)):
            inputs, gradients = (each[:, site.columns] for each in sample)
            if transform:
                inputs, gradients = transform.of_inputs(inputs, expert), transform.of_weights(gradients, expert)
            for block in divergences:
                # The errors are taken as independent, which needs far fewer tokens than their products would.
                divergences[block] += float(np.square(gradients * _rounding_errors(inputs, block)).sum())
    return [divergences[block] for block in blocks]


def _rounding_errors(inputs: Floats, block: int) -> Floats:
    groups = inputs.reshape(-1, block)
    steps = np.maximum(np.abs(groups).max(1, keepdims=True) / _TOP, 1e-30)
    return np.asarray((np.rint(groups / steps) * steps - groups).reshape(inputs.shape), np.float32)
