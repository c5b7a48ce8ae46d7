"""Arrays whose memory is used again. The system clears each page of a fresh one, which costs more than filling it."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_SMALLEST_BITS, _LARGEST_BITS = 17, 25  # the allocator serves smaller ones well, and larger ones are rare
_MOST_KEPT = 128  # of each size; there are never more than were once in use together
_ALIGNMENT = 64
_FREE: dict[int, deque[memoryview]] = {
    bits: deque(maxlen=_MOST_KEPT) for bits in range(_SMALLEST_BITS, _LARGEST_BITS + 1)
}


def reused(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """As `np.empty`. Its memory goes to a later call once the array and all views of it are gone."""
    count = shape if isinstance(shape, int) else math.prod(shape)
    bits = (count * np.dtype(dtype).itemsize - 1).bit_length()
    if bits not in _FREE:
        return np.empty(shape, dtype)
    try:
        memory = _FREE[bits].pop()
    except IndexError:
        fresh = np.empty((1 << bits) + _ALIGNMENT, np.uint8)
        memory = fresh[-fresh.ctypes.data % _ALIGNMENT :].data
    owner = np.frombuffer(memory, dtype, count)  # numpy makes this the base of every view
    weakref.finalize(owner, _FREE[bits].append, memory).atexit = False
    return owner.reshape(shape)
