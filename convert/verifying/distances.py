"""Read every value of each pair of tensors, and measure how far the file's are from the source's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.container import types
from gguf_tools.container.types import GgmlType
from gguf_tools.tensors.rounding_error import largest_row_error
from gguf_tools.tensors.sources import row_spans
from gguf_tools.workers.threads import run_in_order

from .pairing import Pair

# One step of each float type, relative to the value. Two roundings in a row stay within it. Converters work a few
# tensors out in float32, such as RoPE's tables, so they may differ there by more than one step.
_FLOAT_STEP = {types.F64: 2e-5, types.F32: 2e-5, types.F16: 2.0**-10, types.BF16: 2.0**-7}
_SMALLEST_F16 = 2.0**-24
# Below this size the f16 scales of a block type run out of digits. NVFP4's E4M3 scales run out much sooner.
_FINEST_BLOCK_STEP, _FINEST_NVFP4_STEP = 1e-5, 2.0**-10


@dataclass
class Distance:
    """Sums over each matrix of one pair, and counts over all of it."""

    squared_size: np.ndarray  # of the source's values
    product: np.ndarray  # of the file's values with the source's
    squared_error: np.ndarray
    unequal_values: int = 0  # for a float type: those that rounding does not explain
    foreign_rows: int = 0  # for a quantized type: those that are further off than any rounding leaves a row
    has_same_blocks: bool = True  # the file holds the source's own codes, whatever its global scale


def finest_steps(pair: Pair) -> Floats:
    """For each matrix, the error that the file's quantized type may have however small the values are."""
    if pair.found.type in (types.NVFP4, types.F8_E4M3):
        return np.abs(pair.found.global_scale()) * np.float32(_FINEST_NVFP4_STEP)
    return np.full(pair.found.source.matrices, _FINEST_BLOCK_STEP, np.float32)


@dataclass(frozen=True)
class _Rows:
    """The job that compares some rows. Its sums are for each row."""

    name: str
    pair: Pair
    start: int
    stop: int

    @property
    def matrices(self) -> np.ndarray:
        return np.arange(self.start, self.stop) // self.pair.found.source.matrix_rows

    def __call__(self) -> Distance:
        with np.errstate(all="ignore"):  # NaN is gguf-check's to report
            found, expected = self.pair.found.floats(self.start, self.stop), self._expected()
            error = found - expected
            distance = Distance(_row_sums(expected, expected), _row_sums(found, expected), _row_sums(error, error))
            kind = self.pair.found.type
            assert kind
            if kind.is_quantized:
                distance.foreign_rows = self._foreign_rows(distance, kind)
            else:
                distance.unequal_values = self._unequal_values(error, expected, kind)
        distance.has_same_blocks = self._has_same_blocks()
        return distance

    def _expected(self) -> Floats:
        length, expected = self.pair.found.source.row_length, self.pair.expected
        if expected.source.row_length == length:
            return expected.floats(self.start, self.stop)
        # A small tensor with an axis of length 1 in another place.
        return expected.floats(0, expected.source.rows).reshape(-1, length)[self.start : self.stop]

    def _unequal_values(self, error: Floats, expected: Floats, kind: GgmlType) -> int:
        step = _FLOAT_STEP[kind]
        if self.pair.expected.source.is_quantized:  # another converter may decode it in 16 bits
            step = _FLOAT_STEP[types.BF16]
        most = np.abs(expected) * np.float32(step) + np.float32(_SMALLEST_F16)
        is_unequal = np.abs(error) > most
        if (
            size := self.pair.block_size
        ) > 1:  # a rotation mixes any earlier rounding errors, and keeps only their norm
            errors, limits = error.reshape(-1, size), most.reshape(-1, size)
            is_unequal = is_unequal.reshape(-1, size)[_row_sums(errors, errors) > _row_sums(limits, limits)]
        return int(np.count_nonzero(is_unequal))

    def _foreign_rows(self, rows: Distance, kind: GgmlType) -> int:
        most = largest_row_error(kind) * np.sqrt(rows.squared_size)
        most += finest_steps(self.pair)[self.matrices] * math.sqrt(self.pair.found.source.row_length)
        return int(np.count_nonzero(np.sqrt(rows.squared_error) > most))

    def _has_same_blocks(self) -> bool:
        found, expected = self.pair.found, self.pair.expected
        if found.type != expected.type or not expected.source.is_quantized:
            return False
        return np.array_equal(found.source.blocks(self.start, self.stop), expected.source.blocks(self.start, self.stop))


def _row_sums(first: Floats, second: Floats) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->i", first, second), np.float64)


def distances(pairs: Mapping[str, Pair], threads: int | None) -> dict[str, Distance]:
    """The distance of each pair. The file's side must be of a float type, or of a quantized one that can be decoded."""
    totals = {name: Distance(*np.zeros((3, pair.found.source.matrices))) for name, pair in pairs.items()}
    jobs = (
        _Rows(name, pair, start, stop)
        for name, pair in pairs.items()
        for start, stop in row_spans(pair.found.source, types.F32)
    )
    for job, rows in run_in_order(jobs, threads):
        total, matrices = totals[job.name], job.matrices
        np.add.at(total.squared_size, matrices, rows.squared_size)
        np.add.at(total.product, matrices, rows.product)
        np.add.at(total.squared_error, matrices, rows.squared_error)
        total.unequal_values += rows.unequal_values
        total.foreign_rows += rows.foreign_rows
        total.has_same_blocks &= rows.has_same_blocks
    return totals
