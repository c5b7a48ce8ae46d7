"""F32: the values as they are."""

import numpy as np

from ...common.arrays import Bytes, Floats


def decode(blocks: Bytes) -> Floats:
    return blocks.view(np.float32)
