"""Q2_K: 256 weights in 84 bytes. A scale and a minimum nibble for each 16 (16), codes (64), d and dmin (4)."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder, even_levels
from ..kernels.affine import codes_at, two_levels
from ..kernels.jit import kernel
from ..kernels.lanes import fma, lane, scratch, splat, store_bytes
from ..kernels.tiles import fill, reciprocal, store_f16, weights_of_tile

_BLOCK_BYTES = 84
_CODES_AT = 16
_D_AT = 80
_DMIN_AT = 82
_TOP = 3.0  # the largest code
_TOP_SCALE = 15.0


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write Q2_K blocks, as `BlockKernel` describes."""
    tile = scratch()
    for start in range(0, len(values), 256):
        if not fill(tile, values, start, 16):
            return False
        weight_tile = weights_of_tile(weights, start)
        d, dmin, scales, minimums = two_levels(tile, weight_tile, 16, _TOP, _TOP_SCALE)
        at = start // 256 * _BLOCK_BYTES
        gains = reciprocal(d * scales)
        depths = dmin * minimums
        if not (store_f16(out, at + _D_AT, lane(d, 0)) and store_f16(out, at + _DMIN_AT, lane(dmin, 0))):
            return False
        store_bytes(out, at, fma(minimums, 16.0, scales))
        # Each 128 weights are four runs of 32, which share 32 bytes.
        for half in range(2):
            for part in range(2):
                packed = splat(0.0)
                for run in range(4):
                    sub_block = half * 8 + run * 2 + part
                    codes = codes_at(targets, start + sub_block * 16, gains, depths, sub_block, _TOP)
                    packed = fma(codes, 1 << 2 * run, packed)
                store_bytes(out, at + _CODES_AT + half * 32 + part * 16, packed)
    return True


ENCODER = BlockEncoder(encode, levels=even_levels(4), sub_block=16)
