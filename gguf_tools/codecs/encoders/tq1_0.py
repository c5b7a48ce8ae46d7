"""TQ1_0: 256 ternary weights in 54 bytes, as d * (code - 1). Five codes to a byte (48), four to a byte (4), d (2)."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder, even_levels
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, floor, fma, lane, splat, store_bytes
from ..kernels.one_scale import best_scale, code_at
from ..kernels.tiles import reciprocal, store_f16, weights_of_tile

_BLOCK_BYTES = 54
_LAST_AT = 48
_D_AT = 52


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write TQ1_0 blocks, as `BlockKernel` describes."""
    for start in range(0, len(values), 256):
        d, at = best_scale(values, start, 256, weights_of_tile(weights, start), 1.0), start // 256 * _BLOCK_BYTES
        if not store_f16(out, at + _D_AT, lane(d, 0)):
            return False
        # A byte's codes are the digits of a fraction in base 3, the first highest, rounded up to 256ths.
        gain = reciprocal(d)
        for byte in range(0, _LAST_AT, WIDTH):
            first, apart = (start + byte, 32) if byte < 32 else (start + 160, 16)
            digits = splat(0.0)
            for place in range(5):
                digits = fma(digits, 3.0, code_at(targets, first + apart * place, gain, 1.0))
            store_bytes(out, at + byte, floor(fma(digits, 256.0, 242.5) / 243.0))
        last = code_at(targets, start + 240, gain, 1.0)
        for byte in range(4):
            number = 0
            for place in range(4):
                number = 3 * number + int(lane(last, byte + 4 * place))
            out[at + _LAST_AT + byte] = (3 * number * 256 + 242) // 243
    return True


ENCODER = BlockEncoder(encode, levels=even_levels(3), sub_block=1)
