"""Q4_K: 256 weights in 144 bytes. Scales (16), then low and high nibbles from pairs of sub-blocks (128)."""

import numpy as np

from ...arrays import Bytes, Floats
from ..kernels.affine import LENGTH, codes_at, search, store_scales
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, fma, store_bytes
from ..kernels.tiles import reciprocal

_TOP = 15.0


@kernel
def encode(values: Floats, out: Bytes) -> bool:
    tile = np.empty(LENGTH * WIDTH, np.float32)
    blocks = len(values) // 256
    for first in range(0, blocks, 2):
        second = min(first + 1, blocks - 1)
        d, dmin, scales, minimums = search(values, first, second, tile, _TOP)
        gains, depths = reciprocal(d * scales), dmin * minimums
        for half in range(second - first + 1):
            at, start = (first + half) * 144, (first + half) * 256
            if not store_scales(out, at, half, d, dmin, scales, minimums):
                return False
            for pair in range(4):
                for part in range(0, LENGTH, WIDTH):
                    index, sub_block = start + pair * 64 + part, half * 8 + pair * 2
                    low = codes_at(values, index, gains, depths, sub_block, _TOP)
                    high = codes_at(values, index + LENGTH, gains, depths, sub_block + 1, _TOP)
                    store_bytes(out, at + 16 + pair * 32 + part, fma(high, 16.0, low))
    return True
