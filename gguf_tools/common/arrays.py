"""Names for the arrays that pass between modules."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.intp]
Bf16: TypeAlias = NDArray[np.uint16]  # the bits of BF16 values
