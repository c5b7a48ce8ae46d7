"""Widen f16 to float32 with integer steps, which vectorize on every CPU."""

import numpy as np
from numpy.typing import NDArray

from ...common.arrays import Floats
from .jit import kernel


@kernel
def widen_f16(halves: NDArray[np.uint16]) -> Floats:
    bits = np.empty(len(halves), np.int32)
    for i in range(len(halves)):
        size = np.int32(halves[i] & 0x7FFF)
        normal = np.int32((size << 13) + ((224 if size >= 0x7C00 else 112) << 23))
        subnormal = np.float32(np.float32(size) * np.float32(2.0**-24)).view(np.int32)
        bits[i] = (subnormal if size < 0x400 else normal) | (halves[i] & 0x8000) << 16
    return bits.view(np.float32)
