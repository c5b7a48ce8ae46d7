"""Scales that each cover a block of a matrix: a row, a group within a row, or a tile."""

from dataclasses import dataclass, replace

import numpy as np

from gguf_tools.common.arrays import Floats

from ...checkpoint.raw import EXPONENTS, FLOATS, RawTensor
from ..module import Module


@dataclass(frozen=True)
class Grid:
    scales: RawTensor  # [..., blocks down, blocks across]
    height: int
    width: int
    matrix_rows: int
    factor: float = 1.0

    def rows(self, start: int, stop: int) -> Floats:
        """The scales that apply to each row of the weight."""
        matrix, row = np.divmod(np.arange(start, stop), self.matrix_rows)
        wanted = matrix * self.scales.shape[-2] + row // self.height
        found = self.scales.float_rows(int(wanted[0]), int(wanted[-1]) + 1)
        scales: Floats = found[wanted - wanted[0]] * np.float32(self.factor)
        return scales


def grid(module: Module, part: str, block: tuple[int, int], factor: float = 1.0) -> Grid:
    """Blocks at the edges may be partial. Producers add and drop axes of size 1, so those do not count."""
    height, width = block
    shape = (*module.shape[:-2], -(-module.outputs // height), -(-module.inputs // width))
    scales = module.part(part, FLOATS + EXPONENTS)
    if [size for size in scales.shape if size != 1] != [size for size in shape if size != 1]:
        raise module.error(f"its {part} is {scales.description}, where blocks of {height}x{width} need {list(shape)}")
    return Grid(replace(scales, shape=shape), height, width, module.outputs, factor)
