"""Arrays whose memory is used again. The system clears each page of a fresh one, which costs more than filling it."""

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_SMALLEST_BITS, _LARGEST_BITS = 17, 25  # the allocator serves smaller ones well, and larger ones are rare
_MOST_KEPT = 128  # of each size; there are never more than were once in use together
_SIZES_THAT_SERVE = 2  # an idle buffer of the next size is taken before a fresh one is made
_PAGE, _VECTOR = 4096, 32
_PHASE = ContextVar("phase", default=0)  # how far into a page each array begins
_FREE: dict[int, deque[memoryview]] = {
    bits: deque(maxlen=_MOST_KEPT) for bits in range(_SMALLEST_BITS, _LARGEST_BITS + 1)
}


def reused(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """As `np.empty`. Its memory goes to a later call once the array and all views of it are gone."""
    count = shape if isinstance(shape, int) else math.prod(shape)
    bits = (count * np.dtype(dtype).itemsize - 1).bit_length()
    if bits not in _FREE:
        return np.empty(shape, dtype)
    bits, memory = _free_memory(bits)
    owner = np.frombuffer(memory, dtype, count, _PHASE.get())  # numpy makes this the base of every view
    weakref.finalize(owner, _FREE[bits].append, memory).atexit = False
    return owner.reshape(shape)


def _free_memory(least_bits: int) -> tuple[int, memoryview]:
    for bits in range(least_bits, least_bits + _SIZES_THAT_SERVE):
        with contextlib.suppress(KeyError, IndexError):
            return bits, _FREE[bits].pop()
    fresh = np.empty((1 << least_bits) + 2 * _PAGE, np.uint8)
    return least_bits, fresh[-fresh.ctypes.data % _PAGE :].data


@contextlib.contextmanager
def aligned_with(offset: int) -> Iterator[None]:
    """Let arrays begin as far into a page as this offset of a file, so that a direct write needs no copy of them."""
    token = _PHASE.set(0 if offset % _VECTOR else offset % _PAGE)
    try:
        yield
    finally:
        _PHASE.reset(token)


def page_aligned(data: memoryview) -> memoryview:
    """The bytes at the start of a page, copied if need be."""
    if np.frombuffer(data, np.uint8).ctypes.data % _PAGE == 0:
        return data
    room = reused(len(data) + _PAGE, np.uint8)
    copy = room[-room.ctypes.data % _PAGE :][: len(data)]
    copy[:] = data
    return copy.data
