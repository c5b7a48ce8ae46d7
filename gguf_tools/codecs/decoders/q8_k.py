"""Q8_K: 256 weights in 292 bytes. A float32 d, signed bytes, then sums that only dot products use."""

import numpy as np

from ...common.arrays import Bytes, Floats


def decode(blocks: Bytes) -> Floats:
    """The float32 values of flat Q8_K data."""
    table = blocks.reshape(-1, 292)
    values: Floats = table[:, 4:260].view(np.int8).astype(np.float32) * table.view(np.float32)[:, :1]
    return values.reshape(-1)
