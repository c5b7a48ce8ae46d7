"""The scale that brings a matrix within reach of FP8, or of NVFP4's group scales, follows from its magnitudes."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..common.arrays import Bytes, Floats
from ..container import types
from ..container.types import GgmlType
from ..storage.range_cache import reads_in_stored_order, shared_reads
from ..tensors.sources import JOB_BYTES, Packing, Source

# E4M3 ends at 448, and NVFP4's search tries group scales up to about a quarter of the largest value.
_LARGEST_SCALED = {types.NVFP4: 4 * 448, types.F8_E4M3: 448}
SCALED_TYPES = tuple(_LARGEST_SCALED)
# FP8 is scaled up only until its mean exponent is this, where subnormals cost nothing to speak of. GPUs with no FP8
# units may sum the product in F16 before llama.cpp scales it back, and with a peak of 448 massive activations overflow.
_FP8_MEAN_EXPONENT = -5
_COLUMN_STRIDE = 7  # a sample is enough for that mean


class Magnitudes(NamedTuple):
    """Of some rows. The sums are of whole numbers, so they do not depend on how a matrix is cut."""

    peak: float
    exponents: int = 0  # the sum of the binary exponents of the `sampled` values, none of which is zero
    sampled: int = 0


def magnitudes_of(values: Floats, kind: GgmlType) -> Magnitudes:
    """What the global scale of one of the `SCALED_TYPES` needs to know of these rows."""
    peak = float(max(values.max(), -values.min()))
    if kind != types.F8_E4M3:
        return Magnitudes(peak)
    biased = (values[:, ::_COLUMN_STRIDE].view(np.int32) >> 23) & 0xFF
    count = int(np.count_nonzero(biased))
    return Magnitudes(peak, int(biased.sum(dtype=np.int64)) - 127 * count, count)


def measure_rows(source: Source, start: int, stop: int, kind: GgmlType) -> Magnitudes:
    """Read rows for their magnitudes."""
    with np.errstate(all="ignore"), reads_in_stored_order():
        return magnitudes_of(source.floats(start, stop), kind)


def scale_for(parts: Iterable[Magnitudes], kind: GgmlType) -> float:
    """A power of two, so that dividing by it rounds nothing. NaN is passed over, and reported when it is encoded."""
    peaks, exponents, counts = zip(*parts, strict=True)
    peak = np.clip(np.fmax.reduce(peaks, initial=0.0), 2.0**-60, 2.0**60)
    power = np.ceil(np.log2(peak / _LARGEST_SCALED[kind]))
    if sum(counts):
        power = max(power, sum(exponents) // sum(counts) - _FP8_MEAN_EXPONENT)
    return float(np.exp2(power))


@dataclass
class _Share:
    """Rows of a matrix that one thread measures."""

    start: int
    stop: int
    found: Magnitudes | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class ScalesOnDemand:
    """The scale of each matrix, measured by the first jobs that need it. They then encode the bytes that were read."""

    def __init__(self, source: Source, kind: GgmlType) -> None:
        self._source, self._kind = source, kind
        self._known: dict[int, float] = {}
        self._begun: dict[int, list[_Share]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ScalesOnDemand, (self._source, self._kind)

    def __len__(self) -> int:
        return self._source.matrices

    def __getitem__(self, matrix: int) -> float:
        if not 0 <= matrix < len(self):
            raise IndexError(matrix)
        if matrix not in self._known:
            self._known[matrix] = self._measure(matrix)
            self._begun.pop(matrix, None)
        return self._known[matrix]

    def _measure(self, matrix: int) -> float:
        source = self._source
        top, bottom = matrix * source.matrix_rows, (matrix + 1) * source.matrix_rows
        step = max(JOB_BYTES // types.F32.bytes_for(source.row_length), 1)
        shares = [_Share(start, min(start + step, bottom)) for start in range(top, bottom, step)]
        shares = self._begun.setdefault(matrix, shares)
        for waits in (False, True):  # threads first take different rows, and only then wait for each other
            for share in shares:
                if share.found is None and share.lock.acquire(blocking=waits):
                    try:
                        if share.found is None:
                            with shared_reads(source.matrix_bytes):
                                share.found = measure_rows(source, share.start, share.stop, self._kind)
                    finally:
                        share.lock.release()
        return scale_for((share.found for share in shares if share.found), self._kind)


def scale_source(name: str, scales: tuple[float, ...] | ScalesOnDemand, times: Source | None) -> Source:
    """The tensor that holds the scales, multiplied by the values of `times` if there is one."""
    packing = Packing(types.F32)
    return _Scales(origin=name, shape=(len(scales),), stored_as="F32", packing=packing, scales=scales, factors=times)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Scales(Source):
    scales: tuple[float, ...] | ScalesOnDemand
    factors: Source | None

    def blocks(self, start: int, stop: int) -> Bytes:
        values: Floats = np.array([[self.scales[matrix] for matrix in range(len(self.scales))]], np.float32)
        if self.factors:
            values *= self.factors.floats(0, self.factors.rows).reshape(-1)
        return values.view(np.uint8)[start:stop]
