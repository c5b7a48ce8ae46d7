"""The types with blocks of 32 that stand alone: Q4_0, Q5_0, Q4_1 and Q5_1.

A block is its f16 step, its f16 base if it has one, 32 fifth bits if it has those, and then 16 bytes in which byte j
holds the low nibbles of elements j and j + 16.
"""

import numpy as np

from ...common.arrays import Bytes, Floats
from .affine import best_line, codes_at
from .lanes import WIDTH, Lanes, as_bits, fma, lane, load, scratch, store_bytes, where
from .marks import helper
from .signed import best_step
from .tiles import fill, nearest_code, reciprocal, round_to_f16, store_f16, trials, weights_of_tile

# How far past the lowest level each trial sends the value of largest size.
_BEYOND = np.array([0, -0.4, 0.4, -0.8, -1.2, 0.8, -0.2, 0.2, -0.6, -1.0, 0.6, -1.6, 1.1, -2.1], np.float32)


@helper
def _store_codes(out: Bytes, at: int, first: Lanes, second: Lanes, bits: int) -> None:
    if bits == 5:
        for half, codes in enumerate((first, second)):
            fifths = as_bits(codes > 15.0)
            out[at + 2 * half], out[at + 2 * half + 1] = fifths & 0xFF, fifths >> 8
        first = where(first > 15.0, first - 16.0, first)
        second = where(second > 15.0, second - 16.0, second)
        at = at + 4
    store_bytes(out, at, fma(second, 16.0, first))


@helper
def encode_signed(values: Floats, targets: Floats, weights: Floats | None, out: Bytes, bits: int) -> bool:
    """The kernel of Q4_0 and Q5_0, where weight = step * (code - half), for codes of 4 or 5 `bits`."""
    tile = scratch()
    half = float(1 << (bits - 1))
    block_bytes = 2 + 4 * bits
    reaches = scratch()[: trials(weights, 4, len(_BEYOND))]
    for trial in range(len(reaches)):
        reaches[trial] = -half - _BEYOND[trial]
    for start in range(0, len(values), 32 * WIDTH):
        if not fill(tile, values, start, 32):
            return False
        weight_tile = weights_of_tile(weights, start)
        steps = round_to_f16(best_step(tile, weight_tile, 32, half, reaches))
        gains = reciprocal(steps)
        for block in range(WIDTH):
            index = start + 32 * block
            at = (start // 32 + block) * block_bytes
            gain = lane(gains, block)
            if not store_f16(out, at, lane(steps, block)):
                return False
            first = nearest_code(load(targets, index) * gain, -half, half - 1.0) + half
            second = nearest_code(load(targets, index + WIDTH) * gain, -half, half - 1.0) + half
            _store_codes(out, at + 2, first, second, bits)
    return True


@helper
def encode_affine(values: Floats, targets: Floats, weights: Floats | None, out: Bytes, bits: int) -> bool:
    """The kernel of Q4_1 and Q5_1, where weight = step * code + base, for codes of 4 or 5 `bits`."""
    tile, coarse = scratch(), scratch()
    top = float((1 << bits) - 1)
    block_bytes = 4 + 4 * bits
    for start in range(0, len(values), 32 * WIDTH):
        if not fill(tile, values, start, 32):
            return False
        weight_tile = weights_of_tile(weights, start)
        step, base, _, _ = best_line(tile, coarse, weight_tile, 32, top, np.inf)
        steps, bases = round_to_f16(step), round_to_f16(base)
        gains = reciprocal(steps)
        for block in range(WIDTH):
            index, at = start + 32 * block, (start // 32 + block) * block_bytes
            if not (store_f16(out, at, lane(steps, block)) and store_f16(out, at + 2, lane(bases, block))):
                return False
            first = codes_at(targets, index, gains, -bases, block, top)
            second = codes_at(targets, index + WIDTH, gains, -bases, block, top)
            _store_codes(out, at + 4, first, second, bits)
    return True
