"""MXFP4: 32 weights in 17 bytes. A power-of-two scale, then bytes in which byte j holds elements j and j + 16."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder
from ..kernels.fp4 import FP4_LEVELS, fp4_code, fp4_error
from ..kernels.jit import kernel
from ..kernels.lanes import (
    WIDTH,
    fma,
    lane,
    load,
    maximum,
    minimum,
    power_of_two_below,
    scratch,
    splat,
    store_bytes,
    where,
)
from ..kernels.tiles import extremes, fill, weights_of_tile

_BLOCK_BYTES = 17
_SMALLEST_SCALE = 2.0**-100  # keeps 1 / scale finite for a block of zeros


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write MXFP4 blocks, as `BlockKernel` describes."""
    tile = scratch()
    for start in range(0, len(values), 32 * WIDTH):
        if not fill(tile, values, start, 32):
            return False
        weight_tile = weights_of_tile(weights, start)
        low, high = extremes(tile, 32)
        # The usual scale sends the largest size to between 4 and 8. Twice and half of it are tried too.
        usual = maximum(power_of_two_below(maximum(high, -low)) * 0.25, _SMALLEST_SCALE)
        scales, least = usual, splat(np.inf)
        for factor in (1.0, 2.0, 0.5):
            error = fp4_error(tile, weight_tile, 32, usual * factor)
            scales = where(error < least, usual * factor, scales)
            least = minimum(error, least)
        gains = 1.0 / scales
        for block in range(WIDTH):
            index = start + 32 * block
            at = (start // 32 + block) * _BLOCK_BYTES
            gain = lane(gains, block)
            out[at] = np.float32(lane(scales, block)).view(np.int32) >> 23  # E8M0 is a float32's exponent
            first = fp4_code(load(targets, index) * gain)
            second = fp4_code(load(targets, index + WIDTH) * gain)
            store_bytes(out, at + 1, fma(second, 16.0, first))
    return True


ENCODER = BlockEncoder(encode, levels=FP4_LEVELS)
