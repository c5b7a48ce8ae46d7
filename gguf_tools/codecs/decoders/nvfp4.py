"""NVFP4: 64 weights in 36 bytes. Four E4M3 scales, then four groups in which byte j holds elements j and j + 8."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ...common.buffers import reused
from ..kernels.jit import kernel
from ..minifloats import E2M1, E4M3


def decode(blocks: Bytes) -> Floats:
    """The float32 values of flat NVFP4 data."""
    table = blocks.reshape(-1, 36)
    values: Floats = reused((len(table), 4, 16), np.float32)
    _decode(table, values)
    return values.reshape(-1)


@kernel
def _decode(table: Bytes, values: Floats) -> None:
    for block in range(len(table)):
        for group in range(4):
            scale = E4M3[table[block, group] & 0x7F]
            for j in range(8):
                pair = table[block, 4 + group * 8 + j]
                values[block, group, j] = E2M1[pair & 15] * scale
                values[block, group, j + 8] = E2M1[pair >> 4] * scale
