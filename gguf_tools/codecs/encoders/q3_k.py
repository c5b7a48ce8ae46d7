"""Q3_K: 256 weights in 110 bytes, as d * scale * (code - 4). Third bits (32), low bits (64), scales (12), d (2)."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder, even_levels
from ..kernels.jit import kernel
from ..kernels.lanes import (
    Lanes,
    floor,
    fma,
    lane,
    load,
    scratch,
    splat,
    store_8_bytes,
    store_bytes,
    swap_halves,
    where,
)
from ..kernels.marks import helper
from ..kernels.signed import two_levels
from ..kernels.tiles import fill, nearest_code, reciprocal, store_f16, trials, weights_of_tile

_BLOCK_BYTES = 110
_LOW_BITS_AT = 32
_SCALES_AT = 96
_D_AT = 108
# The levels that the trials send a sub-block's value of largest size to. Without weights, the first few serve.
_REACHES = np.array([-4, -3.6, -4.4, -3.2, 3.2, 2.9, 3.5, -3.8, -4.2, -4.8, -3.4, -2.9, -2.6, -5.3, 2.6, 4], np.float32)


@helper
def _store_scales(out: Bytes, at: int, scales: Lanes) -> None:
    """Six bits each: eight bytes of low nibbles, then four of top bits."""
    top_bits = floor((scales + 32.0) * (1 / 16))
    nibbles = fma(top_bits, -16.0, scales + 32.0)
    store_8_bytes(out, at, fma(swap_halves(nibbles), 16.0, nibbles))
    pairs = fma(swap_halves(top_bits), 16.0, top_bits)
    for j in range(4):
        out[at + 8 + j] = int(lane(pairs, j) + 4 * lane(pairs, j + 4))


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write Q3_K blocks, as `BlockKernel` describes."""
    tile = scratch()
    reaches = _REACHES[: trials(weights, 5, len(_REACHES))]
    for start in range(0, len(values), 256):
        if not fill(tile, values, start, 16):
            return False
        weight_tile = weights_of_tile(weights, start)
        d, scales = two_levels(tile, weight_tile, 16, 4.0, reaches)
        at, gains = start // 256 * _BLOCK_BYTES, reciprocal(d * scales)
        if not store_f16(out, at + _D_AT, lane(d, 0)):
            return False
        _store_scales(out, at + _SCALES_AT, scales)
        # Each 128 weights are four runs of 32, which share 32 bytes. All eight runs share the bytes of third bits.
        for part in range(2):
            third_bits = splat(0.0)
            for half in range(2):
                packed = splat(0.0)
                for run in range(4):
                    sub_block = half * 8 + run * 2 + part
                    level = nearest_code(load(targets, start + sub_block * 16) * lane(gains, sub_block), -4.0, 3.0)
                    third_bits = where(level < 0.0, third_bits, third_bits + (1 << half * 4 + run))
                    packed = fma(where(level < 0.0, level + 4.0, level), 1 << 2 * run, packed)
                store_bytes(out, at + _LOW_BITS_AT + half * 32 + part * 16, packed)
            store_bytes(out, at + part * 16, third_bits)
    return True


ENCODER = BlockEncoder(encode, levels=even_levels(8), sub_block=16)
