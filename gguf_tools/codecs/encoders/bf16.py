"""BF16: the top half of a float32, rounded to nearest, ties to even."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..kernels.jit import kernel


@kernel
def encode(values: Floats, out: Bytes) -> bool:
    bits, halves = values.view(np.uint32), out.view(np.uint16)
    largest = np.uint32(0)
    for i in range(len(bits)):
        rounded = np.uint32(bits[i] + 0x7FFF + (bits[i] >> 16 & 1)) >> np.uint32(16)
        halves[i] = rounded
        largest = max(largest, np.uint32(rounded & 0x7FFF))
    return bool(largest < 0x7F80)
