"""Q6_K: 256 weights in 210 bytes, as d * scale * (code - 32). Nibbles (128), top bits (64), scales (16), d (2)."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder, even_levels
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, Lanes, floor, fma, lane, load, maximum, minimum, scratch, splat, store_bytes, where
from ..kernels.marks import helper
from ..kernels.signed import best_step, error_at, refitted
from ..kernels.tiles import (
    extremes,
    fill,
    max_in_block,
    nearest_code,
    reciprocal,
    round_up_to_f16,
    store_f16,
    trials,
    weight_at,
    weights_of_tile,
)

_BLOCK_BYTES = 210
_TOP_BITS_AT = 128
_SCALES_AT = 192
_D_AT = 208
_PEAK_SCALE = 120  # the widest sub-block starts here, which leaves its trials room below 128
_RISING_TRIALS = 12
_CLIPPING_TRIALS = 4  # from there on the scale is over 32 / 31.5 of the tightest, so that no value is clipped
_WHOLE = 1.5 * 2.0**23  # next to this number a float32 steps by 1, so adding it rounds
# The levels that the fitted trials send a sub-block's value of largest size to.
_REACHES = np.array([-32, -31.2, -32.8, -30.4, 31, 30.2], np.float32)


@helper
def _unclipped_error(tile: Floats, weights: Floats | None, step: Lanes) -> Lanes:
    """As `error_at`, in about half the steps, for a step so wide that every value has a code."""
    gain, error = reciprocal(step), splat(0.0)
    for element in range(16):
        x = load(tile, element * WIDTH)
        miss = fma(fma(x, gain, _WHOLE) - _WHOLE, -step, x)
        error = fma(weight_at(weights, element) * miss, miss, error)
    return error


@helper
def _search(tile: Floats, weights: Floats | None) -> tuple[Lanes, Lanes]:
    """Try the 8-bit scales themselves, by true error, so that no fit is spoiled by rounding afterwards."""
    low, high = extremes(tile, 16)
    # Codes reach -32 but only 31, so the scale's sign sends the value of largest size to the negative end.
    sign = where(high > -low, splat(-1.0), splat(1.0))
    step = maximum(high, -low) * (1 / 32)
    d = round_up_to_f16(max_in_block(step, 16) * (1 / _PEAK_SCALE))
    first = floor(step * reciprocal(d) * 0.992)  # begin with a scale that clips a little

    scales, least = splat(0.0), splat(np.inf)
    # A small weight that matters greatly can ask for a scale far from those, so a fitted one is tried too.
    fitted = first if weights is None else floor(best_step(tile, weights, 16, 32.0, _REACHES) * reciprocal(d))
    for trial in range(trials(weights, _RISING_TRIALS, _RISING_TRIALS + 2)):
        wanted = (first + trial) * sign if trial < _RISING_TRIALS else fitted + (trial - _RISING_TRIALS)
        scale = nearest_code(wanted, -128.0, 127.0)
        if _CLIPPING_TRIALS <= trial < _RISING_TRIALS:
            error = _unclipped_error(tile, weights, d * scale)
        else:
            error = error_at(tile, weights, 16, 32.0, d * scale)
        scales = where(error < least, scale, scales)
        least = minimum(error, least)
    return refitted(tile, weights, 16, 32.0, d, scales), scales


@helper
def _split_codes(values: Floats, start: int, gains: Lanes, sub_block: int) -> tuple[Lanes, Lanes]:
    """The low four bits and the top two bits of a sub-block's codes."""
    codes = nearest_code(load(values, start + sub_block * 16) * lane(gains, sub_block), -32.0, 31.0) + 32.0
    top_bits = floor(codes * (1 / 16))
    return fma(top_bits, -16.0, codes), top_bits


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write Q6_K blocks, as `BlockKernel` describes."""
    tile = scratch()
    for start in range(0, len(values), 256):
        if not fill(tile, values, start, 16):
            return False
        weight_tile = weights_of_tile(weights, start)
        d, scales = _search(tile, weight_tile)
        at, gains = start // 256 * _BLOCK_BYTES, reciprocal(d * scales)
        if not store_f16(out, at + _D_AT, lane(d, 0)):
            return False
        store_bytes(out, at + _SCALES_AT, scales)
        # Each 128 weights are four runs of 32. Runs 0 and 2 share nibble bytes, as do runs 1 and 3.
        for half in range(2):
            for part in range(2):
                low0, top0 = _split_codes(targets, start, gains, half * 8 + part)
                low1, top1 = _split_codes(targets, start, gains, half * 8 + part + 2)
                low2, top2 = _split_codes(targets, start, gains, half * 8 + part + 4)
                low3, top3 = _split_codes(targets, start, gains, half * 8 + part + 6)
                store_bytes(out, at + half * 64 + part * 16, fma(low2, 16.0, low0))
                store_bytes(out, at + half * 64 + part * 16 + 32, fma(low3, 16.0, low1))
                top_bits = fma(fma(fma(top3, 4.0, top2), 4.0, top1), 4.0, top0)
                store_bytes(out, at + _TOP_BITS_AT + half * 32 + part * 16, top_bits)
    return True


ENCODER = BlockEncoder(encode, levels=even_levels(64), sub_block=16)
