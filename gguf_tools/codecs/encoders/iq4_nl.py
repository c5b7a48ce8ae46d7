"""IQ4_NL: 32 weights in 18 bytes, laid out as Q4_0, with levels that crowd towards zero."""

from ...common.arrays import Bytes, Floats
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, fma, lane, load, store_bytes
from ..kernels.signed import CURVED, IQ4_REACHES, best_step, iq4_code
from ..kernels.tiles import fill, new_tile, reciprocal, round_to_f16, store_f16, trials

LEVELS = None  # they are lopsided, and turn with the sign of the scale


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    tile, weight_tile, reaches = new_tile(values), new_tile(weights), IQ4_REACHES[: trials(weights, 6, 11)]
    for start in range(0, len(values), 32 * WIDTH):
        fill(tile, values, start, 32)
        fill(weight_tile, weights, start, 32)
        steps = round_to_f16(best_step(tile, weight_tile, 32, CURVED, reaches))
        gains = reciprocal(steps)
        for block in range(WIDTH):
            index, at, gain = start + 32 * block, (start // 32 + block) * 18, lane(gains, block)
            if not store_f16(out, at, lane(steps, block)):
                return False
            first, second = iq4_code(load(targets, index) * gain), iq4_code(load(targets, index + WIDTH) * gain)
            store_bytes(out, at + 2, fma(second, 16.0, first))
    return True
