"""IQ3_S: 256 weights in 110 bytes. d, the codewords' low bytes (64), their top bits (8), signs (32), scales (4)."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder
from ..kernels.codebook import codebook_of, index_of
from ..kernels.grids import ANY_SIGNS, Grid, extra_of, search
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, lane, scratch
from ..kernels.tiles import store_f16, weights_of_tile

_BLOCK_BYTES = 110
_TOP_BITS_AT = 66
_SIGNS_AT = 74
_SCALES_AT = 106
_GRID = Grid(codebook_of("IQ3_S"), 32, ANY_SIGNS, top_scale=15.0, unit=1.0, typical_level=5.7, fits=3, trials=8)


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write IQ3_S blocks, as `BlockKernel` describes."""
    found = scratch()
    for start in range(0, len(values), 32 * WIDTH):
        d, scales = search(_GRID, values, targets, start, weights_of_tile(weights, start), found)
        for sub_block in range(WIDTH):
            at, place = (start // 256 + sub_block // 8) * _BLOCK_BYTES, sub_block % 8
            if place == 0 and not store_f16(out, at, lane(d, sub_block)):
                return False
            top_bits = 0
            for group in range(8):
                index = index_of(_GRID.book, found, group, sub_block)
                out[at + 2 + 8 * place + group] = index & 0xFF
                top_bits |= index >> 8 << group
            out[at + _TOP_BITS_AT + place] = top_bits
            for eight in range(4):
                out[at + _SIGNS_AT + 4 * place + eight] = extra_of(found, eight, sub_block)
            if place % 2:
                out[at + _SCALES_AT + place // 2] = int(lane(scales, sub_block - 1)) | int(lane(scales, sub_block)) << 4
    return True


ENCODER = BlockEncoder(encode, levels=None, grid=_GRID)
