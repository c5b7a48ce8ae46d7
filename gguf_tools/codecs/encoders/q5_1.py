"""Q5_1: 32 weights in 24 bytes."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..kernels.jit import kernel
from ..kernels.legacy import encode_affine

LEVELS = np.linspace(0, 1, 32)


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    return encode_affine(values, targets, weights, out, 5)
