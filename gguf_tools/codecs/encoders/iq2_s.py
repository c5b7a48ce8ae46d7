"""IQ2_S: 256 weights in 82 bytes. d, the codewords' low bytes (32), signs (32), their top bits (8), scales (8)."""

from ...common.arrays import Bytes, Floats
from ..grid_encoder import grid_encoder
from ..kernels.codebook import codebook_of, index_of
from ..kernels.grids import ANY_SIGNS, Grid, extra_of, store_nibbles
from ..kernels.lanes import Lanes
from ..kernels.marks import helper
from ..kernels.tiles import store_little_endian

_SIGNS_AT = 34
_TOP_BITS_AT = 66
_SCALES_AT = 74
_GRID = Grid(codebook_of("IQ2_S"), 16, ANY_SIGNS, top_scale=15.0, unit=0.125, typical_level=23.0, fits=0, trials=8)


@helper
def _pack(out: Bytes, at: int, scales: Lanes, found: Floats, first: int) -> None:
    store_nibbles(out, at + _SCALES_AT, scales, first, 16)
    top_bits = 0
    for eight in range(32):
        sub_block, group = first + eight // 2, eight % 2
        index = index_of(_GRID.book, found, group, sub_block)
        out[at + 2 + eight], out[at + _SIGNS_AT + eight] = index & 0xFF, extra_of(found, group, sub_block)
        top_bits |= index >> 8 << 2 * eight
    store_little_endian(out, at + _TOP_BITS_AT, top_bits, 8)


ENCODER = grid_encoder(_GRID, _pack, block_bytes=82)
