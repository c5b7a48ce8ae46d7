"""Q5_K: 256 weights in 176 bytes. Scales (16), fifth bits with one bit a sub-block (32), nibbles as in Q4_K (128)."""

import numpy as np

from ...arrays import Bytes, Floats
from ..kernels.affine import LENGTH, codes_at, search, store_scales
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, floor, fma, splat, store_bytes
from ..kernels.tiles import reciprocal

_TOP = 31.0


@kernel
def encode(values: Floats, out: Bytes) -> bool:
    tile = np.empty(LENGTH * WIDTH, np.float32)
    blocks = len(values) // 256
    for first in range(0, blocks, 2):
        second = min(first + 1, blocks - 1)
        d, dmin, scales, minimums = search(values, first, second, tile, _TOP)
        gains, depths = reciprocal(d * scales), dmin * minimums
        for half in range(second - first + 1):
            at, start = (first + half) * 176, (first + half) * 256
            if not store_scales(out, at, half, d, dmin, scales, minimums):
                return False
            for part in range(0, LENGTH, WIDTH):
                fifth_bits = splat(0.0)
                for pair in range(4):
                    index, sub_block = start + pair * 64 + part, half * 8 + pair * 2
                    low = codes_at(values, index, gains, depths, sub_block, _TOP)
                    high = codes_at(values, index + LENGTH, gains, depths, sub_block + 1, _TOP)
                    low_bit, high_bit = floor(low * (1 / 16)), floor(high * (1 / 16))
                    fifth_bits = fma(fma(high_bit, 2.0, low_bit), 1 << 2 * pair, fifth_bits)
                    nibbles = fma(fma(high_bit, -16.0, high), 16.0, fma(low_bit, -16.0, low))
                    store_bytes(out, at + 48 + pair * 32 + part, nibbles)
                store_bytes(out, at + 16 + part, fifth_bits)
    return True
