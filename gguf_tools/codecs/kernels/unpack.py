"""Give each code of a little-endian bit stream a byte of its own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.arrays import Bytes, Indices
from ...common.buffers import reused
from .jit import dense, kernel
from .repack import spread

_U64 = np.uint64


def along_rows(stream: Bytes, bits: int) -> Bytes:
    """Eight codes from every `bits` bytes."""
    out = reused(len(stream) // bits, np.uint64)
    _along_rows(stream, bits, out)
    return out.view(np.uint8)


@kernel
def _along_rows(stream: Bytes, bits: int, out: NDArray[np.uint64]) -> None:
    if bits == 4:
        words = stream.view(np.uint32)
        for i in range(len(out)):
            out[i] = spread(words[i])
        return
    # Eight codes are pulled apart in three steps: into fours, twos and ones. Each mask keeps the lower of a pair.
    four = _U64((1 << 4 * bits) - 1)
    two = _U64((1 << 2 * bits) - 1) * _U64(0x0000000100000001)
    one = _U64((1 << bits) - 1) * _U64(0x0001000100010001)
    for i in range(len(out)):
        x = _U64(0)
        for byte in range(bits):
            x |= _U64(stream[_U64(i * bits + byte)]) << _U64(8 * byte)
        x = (x & four) | (x >> _U64(4 * bits) << _U64(32))
        x = (x & two) | ((x >> _U64(2 * bits) & two) << _U64(16))
        out[i] = (x & one) | ((x >> _U64(bits) & one) << _U64(8))


def across_rows(words: NDArray[Any], positions: Indices, bits: int, flip: int) -> Bytes:
    """Each column of `words` is a stream, and output row i takes the bits at `positions[i]` of every one.

    The bits that are set in `flip` are inverted in every code.
    """
    out: Bytes = reused((len(positions), words.shape[1]), np.uint8)
    _across_rows(dense(words), dense(positions), bits, flip, out)
    return out


@kernel
def _across_rows(words: NDArray[Any], positions: Indices, bits: int, flip: int, out: Bytes) -> None:
    width, mask = 8 * words.itemsize, np.uint8((1 << bits) - 1)
    for row in range(len(positions)):
        first = positions[row] // width
        shift = np.uint32(positions[row] % width)
        low, codes = words[first], out[row]
        for i in range(len(codes)):
            codes[i] = np.uint8(np.uint32(low[i]) >> (shift & np.uint32(31))) & mask ^ np.uint8(flip)
        if shift + bits > width:  # the code runs on into the next word
            high = words[first + 1]
            for i in range(len(codes)):
                codes[i] ^= np.uint8(high[i] << (width - shift)) & mask
