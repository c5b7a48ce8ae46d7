"""BF16: the top half of a float32, rounded to nearest, ties to even."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..encoder import FloatEncoder
from ..kernels.jit import kernel

_INFINITY = 0x7F80


@kernel
def encode(values: Floats, out: Bytes) -> bool:
    """Write BF16 values, as `FloatKernel` describes."""
    bits, halves = values.view(np.uint32), out.view(np.uint16)
    largest = np.uint32(0)
    for i in range(len(bits)):
        # Add just under half of the last kept bit; one more if that bit is odd, so that ties go to even.
        rounded = np.uint32(bits[i] + 0x7FFF + (bits[i] >> 16 & 1)) >> np.uint32(16)
        halves[i] = rounded
        largest = max(largest, np.uint32(rounded & 0x7FFF))
    return bool(largest < _INFINITY)


ENCODER = FloatEncoder(encode)
