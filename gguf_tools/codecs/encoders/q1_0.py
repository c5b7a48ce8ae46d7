"""Q1_0: 128 weights in 18 bytes, each d or -d. An f16 d, then a bit for each weight, which is set for d."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder, even_levels
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, as_bits, fma, lane, load, minimum, splat
from ..kernels.tiles import (
    nearest_f16,
    reciprocal,
    store_f16,
    store_little_endian,
    sum_in_block,
    weight_at,
    weights_of_tile,
)

_BLOCK_BYTES = 18
# Times the plain mean of the sizes. A d that fits a few important columns could leave the others worse than zeros.
_LARGEST_D = 1.5


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write Q1_0 blocks, as `BlockKernel` describes. The best d is the weighted mean of the sizes."""
    for start in range(0, len(values), 128):
        at, own_weights = start // 128 * _BLOCK_BYTES, weights_of_tile(weights, start)
        mass = sizes = plain_sizes = splat(0.0)
        for part in range(8):
            index, weight = start + part * WIDTH, weight_at(own_weights, part)
            size = abs(load(values, index))
            mass, sizes, plain_sizes = mass + weight, fma(weight, size, sizes), plain_sizes + size
            store_little_endian(out, at + 2 + 2 * part, ~as_bits(load(targets, index) < 0.0), 2)
        best = sum_in_block(sizes, 16) * reciprocal(sum_in_block(mass, 16))
        d = nearest_f16(minimum(best, sum_in_block(plain_sizes, 16) * (_LARGEST_D / 128)))
        if not store_f16(out, at, lane(d, 0)):
            return False
    return True


ENCODER = BlockEncoder(encode, levels=even_levels(2), sub_block=1)
