"""IQ4_XS: 256 weights in 136 bytes. d (2), the scales' top bits (2) and nibbles (4), codes as in IQ4_NL (128)."""

from ...common.arrays import Bytes, Floats
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, fma, lane, load, store_bytes
from ..kernels.signed import CURVED, IQ4_REACHES, iq4_code, two_levels
from ..kernels.tiles import fill, new_tile, reciprocal, store_f16, trials

LEVELS = None  # they are lopsided, and turn with the sign of the scale


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    tile, weight_tile, reaches = new_tile(values), new_tile(weights), IQ4_REACHES[: trials(weights, 5, 9)]
    for start in range(0, len(values), 32 * WIDTH):
        fill(tile, values, start, 32)
        fill(weight_tile, weights, start, 32)
        d, scales = two_levels(tile, weight_tile, 32, CURVED, reaches)
        gains = reciprocal(d * scales)
        for half in range(2):
            at = (start // 256 + half) * 136
            if not store_f16(out, at, lane(d, half * 8)):
                return False
            top_bits = nibbles = 0
            for j in range(8):
                sub_block = half * 8 + j
                scale, gain, index = int(lane(scales, sub_block)) + 32, lane(gains, sub_block), start + 32 * sub_block
                top_bits, nibbles = top_bits | (scale >> 4) << 2 * j, nibbles | (scale & 15) << 4 * j
                first, second = iq4_code(load(targets, index) * gain), iq4_code(load(targets, index + WIDTH) * gain)
                store_bytes(out, at + 8 + 16 * j, fma(second, 16.0, first))
            for byte in range(6):
                out[at + 2 + byte] = (top_bits | nibbles << 16) >> 8 * byte & 0xFF
    return True
