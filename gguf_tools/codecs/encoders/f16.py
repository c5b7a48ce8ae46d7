"""F16, rounded to nearest, ties to even. numpy's own cast is scalar code on most CPUs, and several times slower."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..kernels.jit import kernel

_SMALLEST_NORMAL = 113 << 23
_REBIAS = 112 << 23


@kernel
def encode(values: Floats, out: Bytes) -> bool:
    bits, halves = values.view(np.int32), out.view(np.uint16)
    largest = np.int32(0)
    for i in range(len(bits)):
        size = np.int32(bits[i] & 0x7FFFFFFF)
        normal = np.int32(size - _REBIAS + 0xFFF + (size >> 13 & 1)) >> np.int32(13)
        # Next to 0.5 a float32 steps by 2^-24, as a subnormal f16 does, so the addition does the rounding.
        subnormal = np.float32(abs(values[i]) + np.float32(0.5)).view(np.int32) & 0x7FF
        rounded = np.int32(subnormal if size < _SMALLEST_NORMAL else normal)
        halves[i] = rounded | (bits[i] >> 16 & 0x8000)
        largest = max(largest, rounded)
    return bool(largest < 0x7C00)
