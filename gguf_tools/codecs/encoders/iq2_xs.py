"""IQ2_XS: 256 weights in 74 bytes. d, then for each 8 a codeword of 9 bits and 7 signs (64), then scales (8)."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder
from ..kernels.codebook import codebook_of, index_of
from ..kernels.grids import EVEN_SIGNS, Grid, extra_of, search
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, lane, scratch
from ..kernels.tiles import store_f16, store_little_endian, weights_of_tile

_BLOCK_BYTES = 74
_SCALES_AT = 66
_GRID = Grid(codebook_of("IQ2_XS"), 16, EVEN_SIGNS, top_scale=15.0, unit=0.125, typical_level=23.0, fits=1, trials=7)


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write IQ2_XS blocks, as `BlockKernel` describes."""
    found = scratch()
    for start in range(0, len(values), 16 * WIDTH):
        d, scales = search(_GRID, values, targets, start, weights_of_tile(weights, start), found)
        at = start // 256 * _BLOCK_BYTES
        if not store_f16(out, at, lane(d, 0)):
            return False
        for pair in range(8):
            out[at + _SCALES_AT + pair] = int(lane(scales, 2 * pair)) | int(lane(scales, 2 * pair + 1)) << 4
        for eight in range(32):
            sub_block, group = eight // 2, eight % 2
            signs = extra_of(found, group, sub_block) & 0x7F
            store_little_endian(out, at + 2 + 2 * eight, index_of(_GRID.book, found, group, sub_block) | signs << 9, 2)
    return True


ENCODER = BlockEncoder(encode, levels=None, grid=_GRID, sub_block=16)
