"""Q4_K: 256 weights in 144 bytes. Scales (16), then low and high nibbles from pairs of sub-blocks (128)."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder, even_levels
from ..kernels.affine import codes_at, store_scales, two_levels
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, fma, scratch, store_bytes
from ..kernels.tiles import fill, reciprocal, weights_of_tile

_BLOCK_BYTES = 144
_CODES_AT = 16
_TOP = 15.0  # the largest code
_TOP_SCALE = 63.0


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write Q4_K blocks, as `BlockKernel` describes."""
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
            for pair in range(4):
                for part in range(0, 32, WIDTH):
                    sub_block = half * 8 + pair * 2
                    low = codes_at(targets, start + sub_block * 32 + part, gains, depths, sub_block, _TOP)
                    high = codes_at(targets, start + sub_block * 32 + 32 + part, gains, depths, sub_block + 1, _TOP)
                    store_bytes(out, at + _CODES_AT + pair * 32 + part, fma(high, 16.0, low))
    return True


ENCODER = BlockEncoder(encode, levels=even_levels(16))
