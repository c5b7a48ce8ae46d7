"""F16. numpy's cast serves norms and scales, so that a plain copy never waits for numba; weights take a kernel."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..coding import kernels

_KERNEL_FROM_BYTES = 1 << 18


def decode(blocks: Bytes) -> Floats:
    """The float32 values of flat F16 data."""
    if len(blocks) < _KERNEL_FROM_BYTES:
        return blocks.view(np.float16).astype(np.float32)
    values: Floats = kernels("widen").widen_f16(blocks.view(np.uint16))
    return values
