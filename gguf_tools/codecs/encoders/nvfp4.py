"""NVFP4: 64 weights in 36 bytes. Four E4M3 scales, then four groups in which byte j holds elements j and j + 8."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder
from ..kernels.fp4 import FP4_LEVELS, fp4_code, fp4_error
from ..kernels.jit import kernel
from ..kernels.lanes import (
    WIDTH,
    Lanes,
    floor,
    fma,
    lane,
    load,
    maximum,
    minimum,
    power_of_two_below,
    scratch,
    splat,
    store_8_bytes,
    swap_halves,
    where,
)
from ..kernels.marks import helper
from ..kernels.tiles import extremes, fill, max_in_block, weights_of_tile

_BLOCK_BYTES = 36
_REACH = 6.3  # how far past the largest code, 6, a value may be sent
# The range of an E4M3 scale.
_SMALLEST = 2.0**-9
_SMALLEST_NORMAL = 2.0**-6
_LARGEST = 448.0
_REBIAS = 120 << 3  # float32's exponent bias is 127, and E4M3's is 7


@helper
def _e4m3_step(scale: Lanes) -> Lanes:
    return maximum(power_of_two_below(scale) * 0.125, _SMALLEST)


@helper
def _search(tile: Floats, weights: Floats | None, peak: Lanes) -> Lanes:
    """Go up through the E4M3 scales, from one that clips the largest value a little to one that sends it near 4."""
    step = _e4m3_step(peak * (1 / _REACH))
    scale = minimum(maximum(floor(peak * (1 / _REACH) / step) * step, _SMALLEST), _LARGEST)
    best, least = scale, splat(np.inf)
    for _ in range(8):
        error = fp4_error(tile, weights, 16, scale)
        best, least = where(error < least, scale, best), minimum(error, least)
        scale = minimum(scale + _e4m3_step(scale), _LARGEST)
    return best


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write NVFP4 blocks, as `BlockKernel` describes."""
    tile = scratch()
    for start in range(0, len(values), 256):
        if not fill(tile, values, start, 16):
            return False
        weight_tile = weights_of_tile(weights, start)
        low, high = extremes(tile, 16)
        peaks = maximum(high, -low)
        if lane(max_in_block(peaks, 16), 0) > _REACH * _LARGEST:
            return False
        scales = _search(tile, weight_tile, peaks)
        gains = 1.0 / scales
        for group in range(WIDTH):
            at = (start // 64 + group // 4) * _BLOCK_BYTES
            scale = np.float32(lane(scales, group))
            # The scale is an E4M3 value already, so its exponent and top three mantissa bits are its code.
            normal = (np.float32(scale).view(np.int32) >> 20) - _REBIAS
            out[at + group % 4] = int(scale / _SMALLEST) if scale < _SMALLEST_NORMAL else normal
            codes = fp4_code(load(targets, start + 16 * group) * lane(gains, group))
            store_8_bytes(out, at + 4 + group % 4 * 8, fma(swap_halves(codes), 16.0, codes))
    return True


ENCODER = BlockEncoder(encode, levels=FP4_LEVELS, sub_block=16)
