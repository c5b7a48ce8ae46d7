"""F8_E4M3: one byte a weight."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ...common.buffers import reused
from ..kernels.jit import kernel
from ..minifloats import E4M3


def decode(blocks: Bytes) -> Floats:
    """The float32 values of flat F8_E4M3 data."""
    values: Floats = reused(len(blocks), np.float32)
    _decode(blocks, values)
    return values


@kernel
def _decode(blocks: Bytes, values: Floats) -> None:
    for i in range(len(blocks)):
        values[i] = E4M3[blocks[i]]
