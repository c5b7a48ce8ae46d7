"""Q4_1: 32 weights in 20 bytes."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder, even_levels
from ..kernels.jit import kernel
from ..kernels.legacy import encode_affine


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write Q4_1 blocks, as `BlockKernel` describes."""
    return encode_affine(values, targets, weights, out, 4)


ENCODER = BlockEncoder(encode, levels=even_levels(16))
