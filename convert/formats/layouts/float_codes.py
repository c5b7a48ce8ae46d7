"""FP8 or INT8 codes that were cast to a float type, and still lack their scales."""

from dataclasses import dataclass

import numpy as np

from gguf_tools.codecs.minifloats import E4M3
from gguf_tools.common.arrays import Floats
from gguf_tools.tensors.derived import Operation, like
from gguf_tools.tensors.sources import Source

from .grid import ScaleGrid

_ROWS_SAMPLED = 8


def holds_codes(weight: Source) -> bool:
    """Whether the first rows are all FP8 or INT8 codes, as those of real weights never are."""
    values = weight.floats(0, min(weight.rows, _ROWS_SAMPLED))
    return bool(values.any() and (np.isin(values, E4M3).all() or np.isin(values, np.arange(-128, 128)).all()))


def times_scales(codes: Source, scales: ScaleGrid) -> Source:
    """The weight that the codes stand for."""
    fields = like(codes, packing=None, why_decoded="its 8-bit codes are stored as floats")
    return _TimesScales(inputs=(codes,), scales=scales, **fields)


@dataclass(frozen=True, kw_only=True, eq=False)
class _TimesScales(Operation):
    scales: ScaleGrid

    def floats(self, start: int, stop: int) -> Floats:
        """Each code, times the scale of its block."""
        values = self.source.floats(start, stop)
        values *= self.scales.rows(start, stop)[:, np.arange(self.row_length) // self.scales.width]
        return values
