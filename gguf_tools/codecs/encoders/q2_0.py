"""Q2_0: 64 weights in 18 bytes, as d * (code - 1). An f16 d, then codes of two bits, the first lowest."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder, even_levels
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, lane
from ..kernels.one_scale import best_scale, code_at
from ..kernels.tiles import reciprocal, store_f16, store_little_endian, weights_of_tile

_BLOCK_BYTES = 18


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write Q2_0 blocks, as `BlockKernel` describes."""
    for start in range(0, len(values), 64):
        d, at = best_scale(values, start, 64, weights_of_tile(weights, start), 2.0), start // 64 * _BLOCK_BYTES
        if not store_f16(out, at, lane(d, 0)):
            return False
        for part in range(4):
            codes, packed = code_at(targets, start + part * WIDTH, reciprocal(d), 2.0), 0
            for place in range(WIDTH):
                packed |= int(lane(codes, place)) << 2 * place
            store_little_endian(out, at + 2 + 4 * part, packed, 4)
    return True


ENCODER = BlockEncoder(encode, levels=even_levels(4), sub_block=1)
