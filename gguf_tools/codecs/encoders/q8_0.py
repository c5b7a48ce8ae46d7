"""Q8_0: 32 weights in 34 bytes, as d * code. An f16 d, then signed bytes."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder, even_levels
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, Lanes, lane, load, maximum, minimum, scratch, splat, store_bytes, where
from ..kernels.marks import helper
from ..kernels.signed import error_at
from ..kernels.tiles import extremes, fill, nearest_code, reciprocal, round_up_to_f16, store_f16, weights_of_tile

_BLOCK_BYTES = 34
# Rounding d up moves the largest value down by under an eighth of a code, so this centres it on 127.
_REACH = 127.045


@helper
def _weighted_steps(tile: Floats, weights: Floats, step: Lanes) -> Lanes:
    """The best of `step` and three slightly wider ones, by weighted error."""
    best, least = step, splat(np.inf)
    for trial in range(4):
        wider = round_up_to_f16(step * (1 + trial / 128))
        error = error_at(tile, weights, 32, 128.0, wider)
        best, least = where(error < least, wider, best), minimum(error, least)
    return best


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write Q8_0 blocks, as `BlockKernel` describes."""
    tile = scratch()
    for start in range(0, len(values), 32 * WIDTH):
        if not fill(tile, values, start, 32):
            return False
        low, high = extremes(tile, 32)
        steps = round_up_to_f16(maximum(high, -low) * (1 / _REACH))
        if weights is not None:
            weight_tile = weights_of_tile(weights, start)
            steps = _weighted_steps(tile, weight_tile, steps)
        gains = reciprocal(steps)
        for block in range(WIDTH):
            at = (start // 32 + block) * _BLOCK_BYTES
            if not store_f16(out, at, lane(steps, block)):
                return False
            for part in (0, WIDTH):
                scaled = load(targets, start + 32 * block + part) * lane(gains, block)
                store_bytes(out, at + 2 + part, nearest_code(scaled, -127.0, 127.0))
    return True


ENCODER = BlockEncoder(encode, levels=even_levels(255))
