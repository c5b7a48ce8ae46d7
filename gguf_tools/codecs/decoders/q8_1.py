"""Q8_1: 32 weights in 36 bytes. An f16 d, an f16 sum that only dot products use, then signed bytes."""

import numpy as np

from ...common.arrays import Bytes, Floats


def decode(blocks: Bytes) -> Floats:
    """The float32 values of flat Q8_1 data."""
    table = blocks.reshape(-1, 36)
    values: Floats = table[:, 4:].view(np.int8).astype(np.float32) * table.view(np.float16)[:, :1]
    return values.reshape(-1)
