"""Q8_0: 32 weights in 34 bytes, as d * code. An f16 d, then signed bytes."""

from ...arrays import Bytes, Floats
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, lane, load, max_of_halves, maximum, rint, store_bytes, swap_halves
from ..kernels.tiles import reciprocal, round_up_to_f16, store_f16


@kernel
def encode(values: Floats, out: Bytes) -> bool:
    for block in range(len(values) // 32):
        first, second = load(values, block * 32), load(values, block * 32 + WIDTH)
        largest = maximum(abs(first), abs(second))
        # Rounding d up moves the largest value down by under an eighth of a code, so this centres it on 127.
        d = round_up_to_f16(max_of_halves(maximum(largest, swap_halves(largest))) * (1 / 127.045))
        if not store_f16(out, block * 34, lane(d, 0)):
            return False
        gain = reciprocal(d)
        store_bytes(out, block * 34 + 2, rint(first * gain))
        store_bytes(out, block * 34 + 2 + WIDTH, rint(second * gain))
    return True
