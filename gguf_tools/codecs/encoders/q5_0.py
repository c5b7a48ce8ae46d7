"""Q5_0: 32 weights in 22 bytes."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..kernels.jit import kernel
from ..kernels.legacy import encode_signed

LEVELS = np.linspace(0, 1, 32)


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    return encode_signed(values, targets, weights, out, 5)
