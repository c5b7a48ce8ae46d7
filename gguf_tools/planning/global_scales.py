"""The scale that brings each matrix within reach of NVFP4's group scales. Finding it takes a pass over the weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..container import types
from ..tensors.sources import Source, row_spans
from ..workers.threads import Runner

# The search tries group scales up to about a quarter of the largest value, and E4M3 ends at 448.
_LARGEST_SCALED = 4 * 448


@dataclass(frozen=True)
class _Peak:
    name: str
    source: Source
    start: int
    stop: int
    result_bytes: int = 8

    def __call__(self) -> float:
        with np.errstate(all="ignore"):
            values = self.source.floats(self.start, self.stop)
        return float(max(values.max(), -values.min()))


def global_scales(sources: Mapping[str, Source], run: Runner) -> dict[str, tuple[float, ...]]:
    """Powers of two, so that dividing by them rounds nothing."""
    peaks = {name: np.zeros(source.matrices) for name, source in sources.items()}
    jobs = (_Peak(name, it, *span) for name, it in sources.items() for span in row_spans(it, types.F32, by_matrix=True))
    for job, peak in run(jobs):
        matrix = job.start // job.source.matrix_rows
        peaks[job.name][matrix] = np.fmax(peaks[job.name][matrix], peak)  # NaN is reported when it is encoded
    exponents = {name: np.ceil(np.log2(np.clip(it, 2.0**-60, 2.0**60) / _LARGEST_SCALED)) for name, it in peaks.items()}
    return {name: tuple(np.exp2(it).tolist()) for name, it in exponents.items()}
