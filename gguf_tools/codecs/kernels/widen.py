"""Widen f16 to float32 with integer steps, which vectorize on every CPU."""

import numpy as np
from numpy.typing import NDArray

from ...common.arrays import Floats
from ...common.buffers import reused
from .jit import kernel

_INFINITY = 0x7C00
_SMALLEST_NORMAL = 0x400
_REBIAS = 112  # float32's exponent bias is 127, and f16's is 15; twice this takes infinity's exponent to 255


def widen_f16(halves: NDArray[np.uint16]) -> Floats:
    """The float32 value of each f16 bit pattern."""
    values: Floats = reused(len(halves), np.float32)
    _widen_f16(halves, values.view(np.int32))
    return values


@kernel
def _widen_f16(halves: NDArray[np.uint16], bits: NDArray[np.int32]) -> None:
    for i in range(len(halves)):
        size = np.int32(halves[i] & 0x7FFF)
        normal = np.int32((size << 13) + ((2 * _REBIAS if size >= _INFINITY else _REBIAS) << 23))
        subnormal = np.float32(np.float32(size) * np.float32(2.0**-24)).view(np.int32)
        bits[i] = (subnormal if size < _SMALLEST_NORMAL else normal) | (halves[i] & 0x8000) << 16
