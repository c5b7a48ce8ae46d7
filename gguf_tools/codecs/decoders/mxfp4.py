"""MXFP4: 32 weights in 17 bytes. A power-of-two scale, then bytes in which byte j holds elements j and j + 16."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ...common.buffers import reused
from ..kernels.jit import kernel
from ..minifloats import E2M1, E8M0


def decode(blocks: Bytes) -> Floats:
    """The float32 values of flat MXFP4 data."""
    table = blocks.reshape(-1, 17)
    values: Floats = reused((len(table), 32), np.float32)
    _decode(table, values)
    return values.reshape(-1)


@kernel
def _decode(table: Bytes, values: Floats) -> None:
    for block in range(len(table)):
        scale = E8M0[table[block, 0]]
        for j in range(16):
            values[block, j] = E2M1[table[block, 1 + j] & 15] * scale
            values[block, j + 16] = E2M1[table[block, 1 + j] >> 4] * scale
