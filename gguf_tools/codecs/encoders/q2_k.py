"""Q2_K: 256 weights in 84 bytes. A scale and a minimum nibble for each 16 (16), codes (64), d and dmin (4)."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..kernels.affine import codes_at, two_levels
from ..kernels.jit import kernel
from ..kernels.lanes import fma, lane, splat, store_bytes
from ..kernels.tiles import fill, new_tile, reciprocal, store_f16

LEVELS = np.linspace(0, 1, 4)


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    tile, weight_tile = new_tile(values), new_tile(weights)
    for start in range(0, len(values), 256):
        fill(tile, values, start, 16)
        fill(weight_tile, weights, start, 16)
        d, dmin, scales, minimums = two_levels(tile, weight_tile, 16, 3.0, 15.0)
        at, gains, depths = start // 256 * 84, reciprocal(d * scales), dmin * minimums
        if not (store_f16(out, at + 80, lane(d, 0)) and store_f16(out, at + 82, lane(dmin, 0))):
            return False
        store_bytes(out, at, fma(minimums, 16.0, scales))
        # Each 128 weights are four runs of 32, which share 32 bytes.
        for half in range(2):
            for part in range(2):
                packed = splat(0.0)
                for run in range(4):
                    sub_block = half * 8 + run * 2 + part
                    packed = fma(
                        codes_at(targets, start + sub_block * 16, gains, depths, sub_block, 3.0), 1 << 2 * run, packed
                    )
                store_bytes(out, at + 16 + half * 32 + part * 16, packed)
    return True
