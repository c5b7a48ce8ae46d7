"""MXFP4: 32 weights in 17 bytes. A power-of-two scale, then bytes in which byte j holds elements j and j + 16."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..kernels.fp4 import FP4_LEVELS, fp4_code, fp4_error
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, fma, lane, load, maximum, minimum, power_of_two_below, splat, store_bytes, where
from ..kernels.tiles import extremes, fill, new_tile

LEVELS = FP4_LEVELS


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    tile, weight_tile = new_tile(values), new_tile(weights)
    for start in range(0, len(values), 32 * WIDTH):
        fill(tile, values, start, 32)
        fill(weight_tile, weights, start, 32)
        low, high = extremes(tile, 32)
        usual = maximum(power_of_two_below(maximum(high, -low)) * 0.25, 2.0**-100)
        scales, least = usual, splat(np.inf)
        for factor in (1.0, 2.0, 0.5):
            error = fp4_error(tile, weight_tile, 32, usual * factor)
            scales, least = where(error < least, usual * factor, scales), minimum(error, least)
        gains = 1.0 / scales
        for block in range(WIDTH):
            index, at, gain = start + 32 * block, (start // 32 + block) * 17, lane(gains, block)
            out[at] = np.float32(lane(scales, block)).view(np.int32) >> 23
            first, second = fp4_code(load(targets, index) * gain), fp4_code(load(targets, index + WIDTH) * gain)
            store_bytes(out, at + 1, fma(second, 16.0, first))
    return True
