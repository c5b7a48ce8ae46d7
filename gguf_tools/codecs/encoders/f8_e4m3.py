"""F8_E4M3, rounded to nearest, ties to even. Its range is so short that a matrix needs a global scale first."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..encoder import FloatEncoder
from ..kernels.jit import kernel

_SMALLEST_NORMAL = 121 << 23  # 2^-6, as the bits of a float32
_REBIAS = 120 << 23  # float32's exponent bias is 127, and E4M3's is 7
_NAN = 0x7F  # it follows 448, and there is no infinity


@kernel
def encode(values: Floats, out: Bytes) -> bool:
    """Write F8_E4M3 values, as `FloatKernel` describes."""
    bits = values.view(np.int32)
    largest = np.int32(0)
    for i in range(len(bits)):
        size = np.int32(bits[i] & 0x7FFFFFFF)
        # 20 bits are dropped. Add just under half of the last kept bit; one more if it is odd, so ties go to even.
        normal = np.int32(size - _REBIAS + 0x7FFFF + (size >> 20 & 1)) >> np.int32(20)
        # Next to 2^14 a float32 steps by 2^-9, as a subnormal E4M3 does, so the addition does the rounding.
        subnormal = np.float32(abs(values[i]) + np.float32(16384)).view(np.int32) & 0xF
        rounded = np.int32(subnormal if size < _SMALLEST_NORMAL else normal)
        out[i] = rounded | (bits[i] >> 24 & 0x80)
        largest = max(largest, rounded)
    return bool(largest < _NAN)


ENCODER = FloatEncoder(encode)
