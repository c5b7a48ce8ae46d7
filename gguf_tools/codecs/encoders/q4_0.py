"""Q4_0: 32 weights in 18 bytes."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder, even_levels
from ..kernels.jit import kernel
from ..kernels.legacy import encode_signed


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write Q4_0 blocks, as `BlockKernel` describes."""
    return encode_signed(values, targets, weights, out, 4)


ENCODER = BlockEncoder(encode, levels=even_levels(16))
