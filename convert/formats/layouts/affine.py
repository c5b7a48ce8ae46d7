"""Integer weights with a float offset: scale * code + offset, with one of each for every group of a row."""

from dataclasses import dataclass

import numpy as np

from gguf_tools.codecs.coding import kernels
from gguf_tools.common.arrays import Bytes, Floats
from gguf_tools.container.types import Q4_1, Q5_1
from gguf_tools.tensors.sources import Packing, Source

from ..module import StoredModule
from .codes import Codes, FromCodes
from .grid import ScaleGrid


def affine(module: StoredModule, codes: Codes, bits: int, scales: ScaleGrid, offsets: ScaleGrid) -> Source:
    """A source of unsigned codes, which stays packed as Q4_1 or Q5_1 where one of those holds them."""
    why = None
    if bits > 5:
        why = f"no GGUF type holds {bits}-bit codes with offsets"
    elif scales.width % Q4_1.block:
        why = f"blocks of {Q4_1.block} do not divide its groups of {scales.width}"
    return _Affine(
        origin=module.name,
        shape=module.shape,
        stored_as=f"INT{bits}",
        packing=None if why else Packing(Q5_1 if bits == 5 else Q4_1),
        why_decoded=why,
        codes=codes,
        scales=scales,
        offsets=offsets,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class _Affine(FromCodes):
    scales: ScaleGrid
    offsets: ScaleGrid

    def blocks(self, start: int, stop: int) -> Bytes:
        """The rows as ggml blocks, with the same codes and with scales and offsets rounded to f16."""
        assert self.packing
        codes = self.codes.rows(start, stop).reshape(-1)
        with np.errstate(all="ignore"):
            fields = np.stack([self.scales.rows(start, stop), self.offsets.rows(start, stop)], -1).astype(np.float16)
        group_of_block = np.arange(0, self.row_length, Q4_1.block) // self.scales.width
        blocks: Bytes = kernels("repack").integers(codes & 15, fields.view(np.uint16), group_of_block, True)
        if self.packing.type == Q5_1:  # it is Q4_1 with each code's fifth bit between the fields and the nibbles
            blocks = blocks.reshape(-1, Q4_1.size)
            fifth_bits = np.packbits(codes >> 4, bitorder="little").reshape(-1, 4)
            blocks = np.concatenate([blocks[:, :4], fifth_bits, blocks[:, 4:]], axis=1)
        return blocks.reshape(stop - start, -1)

    def floats(self, start: int, stop: int) -> Floats:
        """The rows multiplied out, with the scales and offsets as they are stored."""
        values = self.codes.rows(start, stop).astype(np.float32).reshape(stop - start, -1, self.scales.width)
        with np.errstate(all="ignore"):
            values *= self.scales.rows(start, stop)[..., None]
            values += self.offsets.rows(start, stop)[..., None]
        return values.reshape(stop - start, -1)
