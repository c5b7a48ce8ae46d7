"""What DoRA (Liu et al., arXiv:2402.09353) and PEFT's trainable tokens do to a weight, a few rows at a time."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.tensors.derived import Operation, decoded
from gguf_tools.tensors.sources import Source

from ..checkpoint.raw import RawTensor

MAGNITUDES = "lora_magnitude_vector"
TOKEN_ROWS = "trainable_tokens_delta"  # despite the name, they are the rows themselves
WHY_DECODED = "a LoRA adapter is merged into it"
_VALUES_AT_ONCE = 1 << 20
_ONE_PASS_AT_A_TIME = threading.Lock()


def with_rows(source: Source, indices: Sequence[int], rows: RawTensor) -> Source:
    """The matrix, with `rows` in place of those at `indices`."""
    return _WithRows(inputs=(source,), indices=tuple(indices), new=rows, **decoded(source, WHY_DECODED))


def with_row_norms(source: Source, norms: RawTensor) -> Source:
    """The matrix, with each row scaled to its norm."""
    return _WithRowNorms(inputs=(source,), norms=norms, **decoded(source, WHY_DECODED))


def with_column_norms(source: Source, norms: RawTensor) -> Source:
    """The matrix, with each column scaled to its norm. It is read once more, to find the norms that it has."""
    return _WithColumnNorms(inputs=(source,), norms=norms, **decoded(source, WHY_DECODED))


@dataclass(frozen=True, kw_only=True, eq=False)
class _WithRows(Operation):
    indices: tuple[int, ...]
    new: RawTensor

    def floats(self, start: int, stop: int) -> Floats:
        """The source's rows, or their replacements."""
        values = self.source.floats(start, stop)
        for number, index in enumerate(self.indices):
            if start <= index < stop:
                values[index - start] = self.new.float_rows(number, number + 1)[0]
        return values


@dataclass(frozen=True, kw_only=True, eq=False)
class _WithRowNorms(Operation):
    norms: RawTensor

    def floats(self, start: int, stop: int) -> Floats:
        """The source's rows, scaled."""
        values = self.source.floats(start, stop)
        squares = np.square(values, dtype=np.float64).sum(axis=1)
        values *= _gains(self.norms.floats()[start:stop], squares)[:, None]
        return values


@dataclass(frozen=True, kw_only=True, eq=False)
class _WithColumnNorms(Operation):
    norms: RawTensor

    def floats(self, start: int, stop: int) -> Floats:
        """The source's rows, with their columns scaled."""
        with _ONE_PASS_AT_A_TIME:
            gains = self._column_gains
        values = self.source.floats(start, stop)
        values *= gains
        return values

    @cached_property
    def _column_gains(self) -> Floats:
        step, squares = max(_VALUES_AT_ONCE // self.row_length, 1), np.zeros(self.row_length)
        for start in range(0, self.rows, step):
            squares += np.square(self.source.floats(start, min(start + step, self.rows)), dtype=np.float64).sum(axis=0)
        return _gains(self.norms.floats(), squares)


def _gains(norms: Floats, squares: np.ndarray) -> Floats:
    """What gives vectors with these sums of squares those norms. A vector of zeros stays one."""
    gains: Floats = (norms / np.sqrt(np.where(squares > 0, squares, 1))).astype(np.float32)
    return gains
