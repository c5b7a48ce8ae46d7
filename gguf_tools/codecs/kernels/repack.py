"""Move codes from the order in which checkpoints store them into ggml's blocks. No value is rounded."""

import numpy as np
from numpy.typing import NDArray

from ...common.arrays import Bytes, Indices
from .jit import helper, kernel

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


@kernel
def nvfp4(codes: Bytes, scales: Bytes) -> Bytes:
    """NVFP4 blocks, from 32 bytes of codes, low nibble first, and 4 scales for each block."""
    words, scale_words = codes.view(np.uint32), scales.view(np.uint32)
    out = np.empty(len(scale_words) * _NVFP4_WORDS, np.uint32)
    paired = np.empty(1024, np.uint64)
    paired_words = paired.view(np.uint32)
    for first in range(0, len(scales), len(paired)):
        groups = min(len(paired), len(scales) - first)
        some_words, some_scales = words[2 * first :], scales[first:]
        for group in range(groups):
            # ggml's scales have no sign, so a negative one moves into the codes.
            signs = _U64(0x8888888888888888) if some_scales[group] > 0x80 else _U64(0)
            paired[group] = (spread(some_words[2 * group]) | spread(some_words[2 * group + 1]) << _U64(4)) ^ signs
        some_out = out[first // 4 * _NVFP4_WORDS :]
        some_scale_words = scale_words[first // 4 :]
        for block in range(groups // 4):
            some_out[_NVFP4_WORDS * block] = some_scale_words[block] & 0x7F7F7F7F
            for word in range(8):
                some_out[_NVFP4_WORDS * block + 1 + word] = paired_words[8 * block + word]
    return out.view(np.uint8)


@kernel
def mxfp4(codes: Bytes, scales: Bytes) -> Bytes:
    """MXFP4 blocks, from 16 bytes of codes, low nibble first, and a scale for each block."""
    words = codes.view(np.uint32)
    out = np.empty(len(scales) * _MXFP4_BYTES, np.uint8)
    for block in range(len(scales)):
        out[_MXFP4_BYTES * block] = scales[block]
        for half in range(2):
            paired = spread(words[4 * block + half]) | spread(words[4 * block + 2 + half]) << _U64(4)
            for byte in range(8):
                out[_U64(_MXFP4_BYTES * block + 1 + 8 * half + byte)] = paired >> _U64(8 * byte)
    return out


@kernel
def integers(codes: Bytes, fields: NDArray[np.uint16], group_of_block: Indices, as_nibbles: bool) -> Bytes:
    """Blocks of Q4_0, Q4_1 or Q8_0, from a code in each byte and the f16 `fields` of each row and group."""
    rows, _, count = fields.shape
    size = count + (8 if as_nibbles else 16)
    words = codes.view(np.uint64)
    out = np.empty(rows * len(group_of_block) * size, np.uint16)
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
    return out.view(np.uint8)
