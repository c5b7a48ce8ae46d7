"""The value of each code of the small float formats. Tables spare every run ml_dtypes, which takes 0.8 s to import."""

import numpy as np

from ..common.arrays import Floats


def _values(exponent_bits: int, mantissa_bits: int) -> Floats:
    exponent, mantissa = np.divmod(np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    leading_bit = exponent > 0  # subnormals have none, and share the scale of exponent 1
    significand = leading_bit + mantissa / (1 << mantissa_bits)
    sizes = significand * np.exp2(np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E2M1 = _values(2, 1)
E4M3 = _values(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan
E8M0 = np.append(np.exp2(np.arange(255) - 127.0), np.nan).astype(np.float32)
