"""Means of per-token figures, and ratios of such means, with their standard errors.

Neighbouring tokens are not independent, so errors come from the means of blocks of them (batch means). They cover the
sampling of tokens within these passages, not the choice of the passages.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_BLOCK = 32  # tokens


class Estimate(NamedTuple):
    value: float
    error: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ± {self.error:{spec}}"


def mean(texts: Sequence[np.ndarray]) -> Estimate:
    """Each text weighs the same, however many tokens it has."""
    blocks = [[block.mean() for block in np.array_split(text, len(text) // _BLOCK)] for text in texts]
    error = math.sqrt(sum(np.var(means, ddof=1) / len(means) for means in blocks)) / len(texts)
    return Estimate(float(np.mean([text.mean() for text in texts])), error)


def ratio(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> Estimate:
    """Of two means over the same tokens. The error is paired, by the delta method: a token hard for both cancels."""
    base = mean(second).value
    value = mean(first).value / base
    return Estimate(value, mean([one - value * other for one, other in zip(first, second, strict=True)]).error / base)
