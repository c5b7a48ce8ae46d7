"""BF16: the top half of a float32."""

import numpy as np

from ...common.arrays import Bytes, Floats


def decode(blocks: Bytes) -> Floats:
    """The float32 values of flat BF16 data."""
    bits = blocks.view(np.uint16).astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)
