"""IQ1_S: 256 weights in 50 bytes. d, the codewords' low bytes (32), and for each 32: top bits, scale, shift (16)."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder
from ..kernels.codebook import codebook_of, index_of
from ..kernels.grids import SHIFT_OF_SUB_BLOCK, Grid, extra_of, search
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, lane, scratch
from ..kernels.tiles import store_f16, store_little_endian, weights_of_tile

_BLOCK_BYTES = 50
_FIELDS_AT = 34
_GRID = Grid(codebook_of("IQ1_S"), 32, SHIFT_OF_SUB_BLOCK, top_scale=7.0, unit=1.0, typical_level=0.8, fits=0, trials=2)


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write IQ1_S blocks, as `BlockKernel` describes."""
    found = scratch()
    for start in range(0, len(values), 32 * WIDTH):
        d, scales = search(_GRID, values, targets, start, weights_of_tile(weights, start), found)
        for sub_block in range(WIDTH):
            at, place = (start // 256 + sub_block // 8) * _BLOCK_BYTES, sub_block % 8
            if place == 0 and not store_f16(out, at, lane(d, sub_block)):
                return False
            fields = int(lane(scales, sub_block)) << 12 | extra_of(found, 0, sub_block) << 15
            for group in range(4):
                index = index_of(_GRID.book, found, group, sub_block)
                out[at + 2 + 4 * place + group] = index & 0xFF
                fields |= index >> 8 << 3 * group
            store_little_endian(out, at + _FIELDS_AT + 2 * place, fields, 2)
    return True


ENCODER = BlockEncoder(encode, levels=None, grid=_GRID)
