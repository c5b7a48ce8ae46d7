"""IQ4_NL: 32 weights in 18 bytes, laid out as Q4_0, with levels that crowd towards zero."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, fma, lane, load, scratch, store_bytes
from ..kernels.signed import CURVED, IQ4_REACHES, IQ4_SHARES, best_step, iq4_code
from ..kernels.tiles import fill, reciprocal, round_to_f16, store_f16, trials, weights_of_tile

_BLOCK_BYTES = 18


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write IQ4_NL blocks, as `BlockKernel` describes."""
    tile = scratch()
    reaches = IQ4_REACHES[: trials(weights, 6, 11)]
    for start in range(0, len(values), 32 * WIDTH):
        if not fill(tile, values, start, 32):
            return False
        weight_tile = weights_of_tile(weights, start)
        steps = round_to_f16(best_step(tile, weight_tile, 32, CURVED, reaches))
        gains = reciprocal(steps)
        for block in range(WIDTH):
            index = start + 32 * block
            at = (start // 32 + block) * _BLOCK_BYTES
            gain = lane(gains, block)
            if not store_f16(out, at, lane(steps, block)):
                return False
            first = iq4_code(load(targets, index) * gain)
            second = iq4_code(load(targets, index + WIDTH) * gain)
            store_bytes(out, at + 2, fma(second, 16.0, first))
    return True


ENCODER = BlockEncoder(encode, levels=IQ4_SHARES)
