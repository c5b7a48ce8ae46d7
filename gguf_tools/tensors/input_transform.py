"""A change of basis for a matmul's input, which leaves its output as it was."""

from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ..common.arrays import Floats
from .derived import Operation, decoded
from .sources import Source

Float = TypeVar("Float", np.float32, np.float64)
_CACHED_VALUES = 1 << 16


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


@cache
def hadamard_matrix(size: int) -> Floats:
    """Sylvester's, normalized, so that it is its own inverse. Do not change it in place."""
    places = np.arange(size)
    is_negative = np.bitwise_count(places[:, None] & places) & 1
    return np.asarray(np.where(is_negative, -1, 1) / np.sqrt(size), np.float32)


def hadamard(rows: NDArray[Float], block_size: int) -> NDArray[Float]:
    """Multiply each block of columns by the Hadamard matrix. Butterflies round alike on any machine, unlike a BLAS."""
    if block_size == 1:
        return rows
    blocks, result = rows.reshape(-1, block_size), np.empty(rows.shape, rows.dtype)
    step, norm = max(_CACHED_VALUES // block_size, 1), rows.dtype.type(1 / np.sqrt(block_size))
    for start in range(0, len(blocks), step):
        values = blocks[start : start + step].T.copy()  # so that each butterfly is over long runs of memory
        spare = np.empty_like(values)
        for level in range(block_size.bit_length() - 1):
            halves, sums = values.reshape(1 << level, 2, -1), spare.reshape(1 << level, 2, -1)
            np.add(halves[:, 0], halves[:, 1], out=sums[:, 0])
            np.subtract(halves[:, 0], halves[:, 1], out=sums[:, 1])
            values, spare = spare, values
        values *= norm
        result.reshape(-1, block_size)[start : start + step] = values.T
    return result


@dataclass(frozen=True, kw_only=True, eq=False)
class _Transformed(Operation):
    columns: InputTransform | None
    row_scales: Floats | None

    def floats(self, start: int, stop: int) -> Floats:
        values = self.source.floats(start, stop)
        if self.row_scales is not None:
            values = values * self.row_scales.reshape(-1, 1)[start:stop]
        if self.columns is None:
            return values
        scales = self.columns.scales
        if len(scales) > 1:
            scales = scales[np.arange(start, stop) // (self.rows // len(scales))]
        return hadamard(values * scales, self.columns.block_size)


def transformed(source: Source, columns: InputTransform | None, row_scales: Floats | None = None) -> Source:
    """W·S·H, with each row times its scale. It has no index map: ask for that of the untransformed source."""
    return _Transformed(
        inputs=(source,), columns=columns, row_scales=row_scales, **decoded(source, "it is transformed")
    )
