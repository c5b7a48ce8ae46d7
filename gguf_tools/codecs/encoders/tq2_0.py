"""TQ2_0: 256 ternary weights in 66 bytes, as d * (code - 1). Codes of two bits (64), then d (2)."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder, even_levels
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, fma, lane, splat, store_bytes
from ..kernels.one_scale import best_scale, code_at
from ..kernels.tiles import reciprocal, store_f16, weights_of_tile

_BLOCK_BYTES = 66
_D_AT = 64


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write TQ2_0 blocks, as `BlockKernel` describes."""
    for start in range(0, len(values), 256):
        d, at = best_scale(values, start, 256, weights_of_tile(weights, start), 1.0), start // 256 * _BLOCK_BYTES
        if not store_f16(out, at + _D_AT, lane(d, 0)):
            return False
        for byte in range(0, 64, WIDTH):  # a byte holds four weights that lie 32 apart, the first lowest
            first, packed = start + byte // 32 * 128 + byte % 32, splat(0.0)
            for place in range(3, -1, -1):
                packed = fma(packed, 4.0, code_at(targets, first + 32 * place, reciprocal(d), 1.0))
            store_bytes(out, at + byte, packed)
    return True


ENCODER = BlockEncoder(encode, levels=even_levels(3), sub_block=1)
