"""IQ4_XS: 256 weights in 136 bytes. d (2), the scales' top bits (2) and nibbles (4), codes as in IQ4_NL (128)."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, fma, lane, load, scratch, store_bytes
from ..kernels.signed import CURVED, IQ4_REACHES, IQ4_SHARES, iq4_code, two_levels
from ..kernels.tiles import fill, reciprocal, store_f16, trials, weights_of_tile

_BLOCK_BYTES = 136
_SCALES_AT = 2
_CODES_AT = 8


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write IQ4_XS blocks, as `BlockKernel` describes."""
    tile = scratch()
    reaches = IQ4_REACHES[: trials(weights, 5, 9)]
    for start in range(0, len(values), 32 * WIDTH):
        if not fill(tile, values, start, 32):
            return False
        weight_tile = weights_of_tile(weights, start)
        d, scales = two_levels(tile, weight_tile, 32, CURVED, reaches)
        gains = reciprocal(d * scales)
        for half in range(2):
            at = (start // 256 + half) * _BLOCK_BYTES
            if not store_f16(out, at, lane(d, half * 8)):
                return False
            top_bits = nibbles = 0
            for j in range(8):
                sub_block = half * 8 + j
                scale = int(lane(scales, sub_block)) + 32
                gain = lane(gains, sub_block)
                index = start + 32 * sub_block
                top_bits |= (scale >> 4) << (2 * j)
                nibbles |= (scale & 15) << (4 * j)
                first = iq4_code(load(targets, index) * gain)
                second = iq4_code(load(targets, index + WIDTH) * gain)
                store_bytes(out, at + _CODES_AT + 16 * j, fma(second, 16.0, first))
            scale_bits = top_bits | (nibbles << 16)
            for byte in range(6):
                out[at + _SCALES_AT + byte] = (scale_bits >> (8 * byte)) & 0xFF
    return True


ENCODER = BlockEncoder(encode, levels=IQ4_SHARES)
