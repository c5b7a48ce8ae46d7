"""Q2_0: 64 weights in 18 bytes. An f16 d, then two bits for each weight: d * (code - 1)."""

import numpy as np

from ...common.arrays import Bytes, Floats


def decode(blocks: Bytes) -> Floats:
    """The float32 values of flat Q2_0 data."""
    table = blocks.reshape(-1, 18)
    codes = (table[:, 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3).reshape(-1, 64)
    values: Floats = (codes.astype(np.float32) - 1) * table.view(np.float16)[:, :1]
    return values.reshape(-1)
