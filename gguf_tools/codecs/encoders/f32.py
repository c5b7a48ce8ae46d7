"""F32: the values as they are."""

import numpy as np

from ...common.arrays import Bytes, Floats


def encode(values: Floats, out: Bytes) -> bool:
    out.view(np.float32)[:] = values
    return True
