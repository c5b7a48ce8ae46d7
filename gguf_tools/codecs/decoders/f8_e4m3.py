"""F8_E4M3: one byte a weight."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..kernels.jit import kernel
from ..minifloats import E4M3


@kernel
def decode(blocks: Bytes) -> Floats:
    """The float32 values of flat F8_E4M3 data."""
    values = np.empty(len(blocks), np.float32)
    for i in range(len(blocks)):
        values[i] = E4M3[blocks[i]]
    return values
