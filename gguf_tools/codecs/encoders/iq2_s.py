"""IQ2_S: 256 weights in 82 bytes. d, the codewords' low bytes (32), signs (32), their top bits (8), scales (8)."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder
from ..kernels.codebook import codebook_of, index_of
from ..kernels.grids import ANY_SIGNS, Grid, extra_of, search
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, lane, scratch
from ..kernels.tiles import store_f16, store_little_endian, weights_of_tile

_BLOCK_BYTES = 82
_SIGNS_AT = 34
_TOP_BITS_AT = 66
_SCALES_AT = 74
_GRID = Grid(codebook_of("IQ2_S"), 16, ANY_SIGNS, top_scale=15.0, unit=0.125, typical_level=23.0, fits=0, trials=5)


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write IQ2_S blocks, as `BlockKernel` describes."""
    found = scratch()
    for start in range(0, len(values), 16 * WIDTH):
        d, scales = search(_GRID, values, targets, start, weights_of_tile(weights, start), found)
        at = start // 256 * _BLOCK_BYTES
        if not store_f16(out, at, lane(d, 0)):
            return False
        for pair in range(8):
            out[at + _SCALES_AT + pair] = int(lane(scales, 2 * pair)) | int(lane(scales, 2 * pair + 1)) << 4
        top_bits = 0
        for eight in range(32):
            sub_block, group = eight // 2, eight % 2
            index = index_of(_GRID.book, found, group, sub_block)
            out[at + 2 + eight], out[at + _SIGNS_AT + eight] = index & 0xFF, extra_of(found, group, sub_block)
            top_bits |= index >> 8 << 2 * eight
        store_little_endian(out, at + _TOP_BITS_AT, top_bits, 8)
    return True


ENCODER = BlockEncoder(encode, levels=None, grid=_GRID, sub_block=16)
