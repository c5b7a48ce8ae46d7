"""Move codes from the order in which checkpoints store them into ggml's blocks. No value is rounded."""

import numpy as np
from numpy.typing import NDArray

from ...common.arrays import Bytes, Indices
from ...common.buffers import reused
from .jit import dense, kernel
from .lanes import pair_nibbles
from .marks import helper

# Unsigned indices spare numba its check for negative ones, which would keep the loops from vectorizing.
_U64 = np.uint64
_NVFP4_WORDS = 9  # 32-bit words in a block: one of scales, then eight of codes
_MXFP4_BYTES = 17


@helper
def spread(nibbles: np.uint32) -> np.uint64:
    """Give each of eight nibbles a byte of its own."""
    x = _U64(nibbles)
    x = (x | x << _U64(16)) & _U64(0x0000FFFF0000FFFF)
    x = (x | x << _U64(8)) & _U64(0x00FF00FF00FF00FF)
    return _U64((x | x << _U64(4)) & _U64(0x0F0F0F0F0F0F0F0F))


def nvfp4(codes: Bytes, scales: Bytes) -> Bytes:
    """NVFP4 blocks, from 32 bytes of codes, low nibble first, and 4 scales for each block."""
    out: Bytes = reused(len(scales) * _NVFP4_WORDS, np.uint8)
    _nvfp4(codes, scales.view(np.uint32), out, out.view(np.uint32))
    return out


@kernel
def _nvfp4(codes: Bytes, scales: NDArray[np.uint32], out: Bytes, out_words: NDArray[np.uint32]) -> None:
    for block in range(len(scales)):
        at, four = _U64(_NVFP4_WORDS * block), scales[block]
        out_words[at] = four & 0x7F7F7F7F
        pair_nibbles(codes, 32 * block, out, 4 * at + _U64(4))
        if four & 0x80808080:  # ggml's scales have no sign, so a negative one moves into the codes
            for word in range(8):
                if (four >> (word // 2 * 8)) & 0xFF > 0x80:
                    out_words[at + _U64(1 + word)] ^= 0x88888888


@kernel
def has_finite_scales(words: NDArray[np.uint32]) -> bool:
    """Whether NVFP4 blocks are free of E4M3's NaN, the only scale whose low seven bits carry when 1 is added."""
    carries = 0
    for block in range(len(words) // _NVFP4_WORDS):
        carries |= (words[_U64(_NVFP4_WORDS * block)] & 0x7F7F7F7F) + 0x01010101
    return not carries & 0x80808080


def mxfp4(codes: Bytes, scales: Bytes) -> Bytes:
    """MXFP4 blocks, from 16 bytes of codes, low nibble first, and a scale for each block."""
    out: Bytes = reused(len(scales) * _MXFP4_BYTES, np.uint8)
    _mxfp4(codes.view(np.uint32), scales, out)
    return out


@kernel
def _mxfp4(words: NDArray[np.uint32], scales: Bytes, out: Bytes) -> None:
    for block in range(len(scales)):
        out[_MXFP4_BYTES * block] = scales[block]
        for half in range(2):
            paired = spread(words[4 * block + half]) | spread(words[4 * block + 2 + half]) << _U64(4)
            for byte in range(8):
                out[_U64(_MXFP4_BYTES * block + 1 + 8 * half + byte)] = paired >> _U64(8 * byte)


def integers(codes: Bytes, fields: NDArray[np.uint16], group_of_block: Indices, as_nibbles: bool) -> Bytes:
    """Blocks of Q4_0, Q4_1 or Q8_0, from a code in each byte and the f16 `fields` of each row and group."""
    size = fields.shape[2] + (8 if as_nibbles else 16)
    out = reused(len(fields) * len(group_of_block) * size, np.uint16)
    _integers(codes.view(np.uint64), dense(fields), dense(group_of_block), as_nibbles, out)
    return out.view(np.uint8)


@kernel
def _integers(
    words: NDArray[np.uint64],
    fields: NDArray[np.uint16],
    group_of_block: Indices,
    as_nibbles: bool,
    out: NDArray[np.uint16],
) -> None:
    rows, _, count = fields.shape
    size = count + (8 if as_nibbles else 16)
    for row in range(rows):
        for block in range(len(group_of_block)):
            index = row * len(group_of_block) + block
            for field in range(count):
                out[_U64(index * size + field)] = fields[row, _U64(group_of_block[block]), field]
            for part in range(2 if as_nibbles else 4):
                word = words[_U64(4 * index + part)]
                if as_nibbles:
                    word |= words[_U64(4 * index + part + 2)] << _U64(4)
                for quarter in range(4):
                    out[_U64(index * size + count + 4 * part + quarter)] = word >> _U64(16 * quarter)
