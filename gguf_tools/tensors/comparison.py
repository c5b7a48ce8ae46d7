"""Measure how far the values of one source are from another's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..container import types
from ..workers.threads import run_in_order
from .sources import Source, row_spans


@dataclass(frozen=True)
class _Squares:
    name: str
    found: Source
    expected: Source
    start: int
    stop: int

    def __call__(self) -> tuple[float, float]:
        with np.errstate(all="ignore"):
            found, expected = (source.floats(self.start, self.stop) for source in (self.found, self.expected))
            found -= expected
            miss, size = (float(np.einsum("ij,ij", each, each, dtype=np.float64)) for each in (found, expected))
        return miss, size


def relative_errors(pairs: Mapping[str, tuple[Source, Source]], threads: int | None) -> dict[str, float]:
    """For each pair, the RMS of the difference over the RMS of the second."""
    jobs = (_Squares(name, *pair, *span) for name, pair in pairs.items() for span in row_spans(pair[0], types.F32))
    sums = dict.fromkeys(pairs, (0.0, 0.0))
    for job, (miss, size) in run_in_order(jobs, threads):
        sums[job.name] = sums[job.name][0] + miss, sums[job.name][1] + size
    return {name: math.sqrt(miss / size) if size else math.inf if miss else 0.0 for name, (miss, size) in sums.items()}
