"""Q5_K: 256 weights in 176 bytes. Scales (16), fifth bits with one bit a sub-block (32), nibbles as in Q4_K (128)."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder, even_levels
from ..kernels.affine import codes_at, store_scales, two_levels
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, floor, fma, scratch, splat, store_bytes
from ..kernels.tiles import fill, reciprocal, weights_of_tile

_BLOCK_BYTES = 176
_FIFTH_BITS_AT = 16
_NIBBLES_AT = 48
_TOP = 31.0  # the largest code
_TOP_SCALE = 63.0


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write Q5_K blocks, as `BlockKernel` describes."""
    tile = scratch()
    for start in range(0, len(values), 32 * WIDTH):
        if not fill(tile, values, start, 32):
            return False
        weight_tile = weights_of_tile(weights, start)
        d, dmin, scales, minimums = two_levels(tile, weight_tile, 32, _TOP, _TOP_SCALE)
        gains, depths = reciprocal(d * scales), dmin * minimums
        for half in range(2):  # a tile holds two super-blocks
            at = (start // 256 + half) * _BLOCK_BYTES
            if not store_scales(out, at, half, d, dmin, scales, minimums):
                return False
            for part in range(0, 32, WIDTH):
                fifth_bits = splat(0.0)
                for pair in range(4):
                    sub_block = half * 8 + pair * 2
                    low = codes_at(targets, start + sub_block * 32 + part, gains, depths, sub_block, _TOP)
                    high = codes_at(targets, start + sub_block * 32 + 32 + part, gains, depths, sub_block + 1, _TOP)
                    low_bit, high_bit = floor(low * (1 / 16)), floor(high * (1 / 16))
                    fifth_bits = fma(fma(high_bit, 2.0, low_bit), 1 << 2 * pair, fifth_bits)
                    nibbles = fma(fma(high_bit, -16.0, high), 16.0, fma(low_bit, -16.0, low))
                    store_bytes(out, at + _NIBBLES_AT + pair * 32 + part, nibbles)
                store_bytes(out, at + _FIFTH_BITS_AT + part, fifth_bits)
    return True


ENCODER = BlockEncoder(encode, levels=even_levels(32))
