"""F32: the values as they are."""

import numpy as np

from ...common.arrays import Bytes, Floats
from ..encoder import FloatEncoder


def encode(values: Floats, out: Bytes) -> bool:
    """Write F32 values, as `FloatKernel` describes."""
    out.view(np.float32)[:] = values
    return True


ENCODER = FloatEncoder(encode)
