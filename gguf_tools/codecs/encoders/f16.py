"""F16, rounded to nearest, ties to even. numpy's own cast is scalar code on most CPUs, and several times slower."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..encoder import FloatEncoder
from ..kernels.jit import kernel

_SMALLEST_NORMAL = 113 << 23  # 2^-14, as the bits of a float32
_REBIAS = 112 << 23  # float32's exponent bias is 127, and f16's is 15
_INFINITY = 0x7C00


@kernel
def encode(values: Floats, out: Bytes) -> bool:
    """Write F16 values, as `FloatKernel` describes."""
    bits, halves = values.view(np.int32), out.view(np.uint16)
    largest = np.int32(0)
    for i in range(len(bits)):
        size = np.int32(bits[i] & 0x7FFFFFFF)
        # 13 bits are dropped. Add just under half of the last kept bit; one more if it is odd, so ties go to even.
        normal = np.int32(size - _REBIAS + 0xFFF + (size >> 13 & 1)) >> np.int32(13)
        # Next to 0.5 a float32 steps by 2^-24, as a subnormal f16 does, so the addition does the rounding.
        subnormal = np.float32(abs(values[i]) + np.float32(0.5)).view(np.int32) & 0x7FF
        rounded = np.int32(subnormal if size < _SMALLEST_NORMAL else normal)
        halves[i] = rounded | (bits[i] >> 16 & 0x8000)
        largest = max(largest, rounded)
    return bool(largest < _INFINITY)


ENCODER = FloatEncoder(encode)
