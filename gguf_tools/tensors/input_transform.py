"""A change of basis for a matmul's input, which leaves its output as it was."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from ..common.arrays import Floats


@dataclass(frozen=True, eq=False)
class InputTransform:
    """The weight W becomes W·S·H, and its input x becomes H·S⁻¹·x. Weights with the same input share one object.

    S is diagonal: channel scales, times the signs of a rotation. H is a Hadamard matrix for each block of columns.
    """

    scales: Floats  # S, as [1, columns], or with a row for each expert
    block_size: int = 1

    def scales_of(self, expert: int) -> Floats:
        """The diagonal of S."""
        row: Floats = self.scales[expert if len(self.scales) > 1 else 0]
        return row

    def of_weights(self, rows: Floats, expert: int = 0) -> Floats:
        """Rows of W·S·H. The gradient of an input changes in the same way."""
        return hadamard(rows * self.scales_of(expert), self.block_size)

    def of_inputs(self, rows: Floats, expert: int = 0) -> Floats:
        """H·S⁻¹·x, for an x in each row."""
        return hadamard(rows / self.scales_of(expert), self.block_size)

    def undone(self, rows: Floats, expert: int = 0) -> Floats:
        """The rows of W, from those of W·S·H."""
        return hadamard(rows, self.block_size) / self.scales_of(expert)


@cache
def hadamard_matrix(size: int) -> Floats:
    """Sylvester's, normalized, so that it is its own inverse. Do not change it in place."""
    places = np.arange(size)
    is_negative = np.bitwise_count(places[:, None] & places) & 1
    return np.asarray(np.where(is_negative, -1, 1) / np.sqrt(size), np.float32)


def hadamard(rows: Floats, block_size: int) -> Floats:
    """Multiply each block of columns by the Hadamard matrix."""
    if block_size == 1:
        return rows
    return (rows.reshape(-1, block_size) @ hadamard_matrix(block_size)).reshape(rows.shape)
