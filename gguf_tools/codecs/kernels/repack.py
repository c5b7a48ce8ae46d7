"""Move codes from the order in which checkpoints store them into ggml's blocks. No value is rounded."""

import numpy as np

from ...arrays import Bytes
from .jit import helper, kernel

_U64 = np.uint64


@helper
def _spread(nibbles: np.uint32) -> np.uint64:
    """Give each of eight nibbles a byte of its own."""
    x = _U64(nibbles)
    x = (x | x << _U64(16)) & _U64(0x0000FFFF0000FFFF)
    x = (x | x << _U64(8)) & _U64(0x00FF00FF00FF00FF)
    return _U64((x | x << _U64(4)) & _U64(0x0F0F0F0F0F0F0F0F))


@kernel
def nvfp4(codes: Bytes, scales: Bytes) -> Bytes:
    """From 32 bytes of codes, low nibble first, and 4 scales for each block."""
    words, scale_words = codes.view(np.uint32), scales.view(np.uint32)
    out = np.empty(len(scale_words) * 9, np.uint32)
    paired = np.empty(1024, np.uint64)
    paired_words = paired.view(np.uint32)
    for first in range(0, len(scales), len(paired)):
        groups = min(len(paired), len(scales) - first)
        some_words, some_scales = words[2 * first :], scales[first:]
        for group in range(groups):
            # ggml's scales have no sign, so a negative one moves into the codes.
            signs = _U64(0x8888888888888888) if some_scales[group] > 0x80 else _U64(0)
            paired[group] = (_spread(some_words[2 * group]) | _spread(some_words[2 * group + 1]) << _U64(4)) ^ signs
        some_out, some_scale_words = out[first // 4 * 9 :], scale_words[first // 4 :]
        for block in range(groups // 4):
            some_out[9 * block] = some_scale_words[block] & 0x7F7F7F7F
            for word in range(8):
                some_out[9 * block + 1 + word] = paired_words[8 * block + word]
    return out.view(np.uint8)
