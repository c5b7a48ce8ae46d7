"""F64, rounded to float32."""

import numpy as np

from ...common.arrays import Bytes, Floats


def decode(blocks: Bytes) -> Floats:
    """The float32 values of flat F64 data."""
    return blocks.view(np.float64).astype(np.float32)
