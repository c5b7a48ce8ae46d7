"""BF16: the top half of a float32."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ...common.buffers import reused


def decode(blocks: Bytes) -> Floats:
    """The float32 values of flat BF16 data."""
    bits = reused(len(blocks) // 2, np.uint32)
    np.left_shift(blocks.view(np.uint16), 16, out=bits, dtype=np.uint32)
    return bits.view(np.float32)
