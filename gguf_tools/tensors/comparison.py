"""Measure how far the values of one source are from another's."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..common.arrays import Floats
from ..container import types
from ..workers.threads import run_in_order
from .sources import Source, row_spans


@dataclass(frozen=True)
class _Squares:
    """A job: the sums of squares of the difference and of the expected values, over some rows."""

    name: str
    found: Source
    expected: Source
    start: int
    stop: int

    def __call__(self) -> tuple[float, float]:
        with np.errstate(all="ignore"):
            difference = self.found.floats(self.start, self.stop)
            expected = self.expected.floats(self.start, self.stop)
            difference -= expected
            return _sum_of_squares(difference), _sum_of_squares(expected)


def _sum_of_squares(values: Floats) -> float:
    return float(np.einsum("ij,ij", values, values, dtype=np.float64))


def relative_errors(pairs: Mapping[str, tuple[Source, Source]], threads: int | None) -> dict[str, float]:
    """For each pair, the RMS of the difference over the RMS of the second; infinite if only the second is all zeros."""
    misses = dict.fromkeys(pairs, 0.0)
    sizes = dict.fromkeys(pairs, 0.0)
    for job, (miss, size) in run_in_order(_jobs(pairs), threads):
        misses[job.name] += miss
        sizes[job.name] += size
    return {name: _relative_error(misses[name], sizes[name]) for name in pairs}


def _jobs(pairs: Mapping[str, tuple[Source, Source]]) -> Iterator[_Squares]:
    for name, (found, expected) in pairs.items():
        for start, stop in row_spans(found, types.F32):
            yield _Squares(name, found, expected, start, stop)


def _relative_error(miss: float, size: float) -> float:
    if size:
        return math.sqrt(miss / size)
    return math.inf if miss else 0.0
