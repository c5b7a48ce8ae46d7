"""F32: the values as they are."""

import numpy as np

from ...common.arrays import Bytes, Floats


def decode(blocks: Bytes) -> Floats:
    """The float32 values of flat F32 data."""
    return blocks.view(np.float32)
