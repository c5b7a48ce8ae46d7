"""How far rounding moves weights. gguf-verify's limits come from it, and calibration keeps within them."""

from ..container import types
from ..container.types import GgmlType


def usual_error(kind: GgmlType) -> float:
    """The relative RMS error of rounding to a type: it halves with each bit. FP4 and FP8 spend theirs less well."""
    bits = 8 * kind.size / kind.block
    if kind.is_fp4:
        return 0.13
    if kind == types.F8_E4M3:
        return 0.03
    return 0.002 if bits >= 16 else min(2.1 * 2.0**-bits, 0.6)


def largest_matrix_error(kind: GgmlType) -> float:
    """The relative error that a matrix may have. Importance or GPTQ may double that of columns that matter little."""
    return min(0.03 + 3 * usual_error(kind), 0.9)


def largest_row_error(kind: GgmlType) -> float:
    """The relative error that a row may have: too short a sample for a tight limit. Another row is off by 1.4."""
    return max(0.5, 4 * usual_error(kind))
