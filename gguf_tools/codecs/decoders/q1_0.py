"""Q1_0: 128 weights in 18 bytes. An f16 d, then a bit for each weight: d or -d."""

import numpy as np

from ...common.arrays import Bytes, Floats


def decode(blocks: Bytes) -> Floats:
    """The float32 values of flat Q1_0 data."""
    table = blocks.reshape(-1, 18)
    signs = np.unpackbits(table[:, 2:], axis=1, bitorder="little").astype(np.float32) * 2 - 1
    values: Floats = signs * table.view(np.float16)[:, :1]
    return values.reshape(-1)
