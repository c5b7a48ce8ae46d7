"""IQ2_XXS: 256 weights in 66 bytes. d, then for each 32: four codewords (4), and 4 x 7 signs with a scale (4)."""

from ...common.arrays import Bytes, Floats
from ..encoder import BlockEncoder
from ..kernels.codebook import codebook_of, index_of
from ..kernels.grids import EVEN_SIGNS, Grid, extra_of, search
from ..kernels.jit import kernel
from ..kernels.lanes import WIDTH, lane, scratch
from ..kernels.tiles import store_f16, store_little_endian, weights_of_tile

_BLOCK_BYTES = 66
_GRID = Grid(codebook_of("IQ2_XXS"), 32, EVEN_SIGNS, top_scale=15.0, unit=0.125, typical_level=23.0, fits=1, trials=7)


@kernel
def encode(values: Floats, targets: Floats, weights: Floats | None, out: Bytes) -> bool:
    """Write IQ2_XXS blocks, as `BlockKernel` describes."""
    found = scratch()
    for start in range(0, len(values), 32 * WIDTH):
        d, scales = search(_GRID, values, targets, start, weights_of_tile(weights, start), found)
        for sub_block in range(WIDTH):
            at, place = (start // 256 + sub_block // 8) * _BLOCK_BYTES, sub_block % 8
            if place == 0 and not store_f16(out, at, lane(d, sub_block)):
                return False
            signs = int(lane(scales, sub_block)) << 28
            for group in range(4):
                out[at + 2 + 8 * place + group] = index_of(_GRID.book, found, group, sub_block)
                signs |= (extra_of(found, group, sub_block) & 0x7F) << 7 * group
            store_little_endian(out, at + 6 + 8 * place, signs, 4)
    return True


ENCODER = BlockEncoder(encode, levels=None, grid=_GRID)
