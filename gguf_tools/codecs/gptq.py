"""GPTQ without torch, for a Hessian that is block diagonal: later columns make up for each one's rounding error.

Frantar, Ashkboos, Hoefler and Alistarh, 2022, arXiv:2210.17323, with activation order. The loop has the equivalent LDLQ
form (Chee et al., 2023, arXiv:2307.13304), which inverts no Hessian; grid types round eight columns at once, as the
block LDLQ of QuIP# does (Tseng et al., 2024, arXiv:2402.04396).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..common.arrays import Bytes, Floats, Indices
from ..container.types import GgmlType
from .coding import decode, encode, encoder_of, kernels
from .encoder import BlockEncoder

_FAR = 1e15  # beyond the range of any block


@dataclass(frozen=True)
class Factor:
    """A Hessian of some neighbouring columns as U D Uᵀ, where U is upper triangular with a unit (block) diagonal."""

    order: Indices  # the columns that matter most are rounded first, while there are others to make up for them
    upper: Floats  # [i, j]: how much of the error of the i-th column in `order` the j-th takes
    importance: Floats  # D, by column: the cost of the part of its error that no later column can make up for


def group_width(kind: GgmlType) -> int:
    """The number of neighbouring weights that this type can only round together."""
    return 8 if _encoder(kind).grid else 1


def factorize(hessian: np.ndarray, width: int) -> Factor:
    """The factor of one positive definite block of a few hundred columns, for a type of this `group_width`."""
    groups = np.argsort(-hessian.diagonal().reshape(-1, width).sum(1), kind="stable")
    order = (groups[:, None] * width + np.arange(width)).reshape(-1)
    backwards = order[::-1]
    upper = np.linalg.cholesky(hessian[backwards[:, None], backwards].astype(np.float64))[::-1, ::-1]
    by_group = upper.reshape(len(upper), -1, width).swapaxes(0, 1)
    blocks = by_group.reshape(len(groups), -1, width, width)[np.arange(len(groups)), np.arange(len(groups))]
    unit = (by_group @ np.linalg.inv(blocks)).swapaxes(0, 1).reshape(upper.shape)
    importance = np.square(blocks).sum(2).reshape(-1)[np.argsort(order)]
    return Factor(order, unit.astype(np.float32), importance.astype(np.float32))


def encode_gptq(kind: GgmlType, values: Floats, factors: Sequence[Factor]) -> Bytes:
    """Encode rows of a type with blocks. `factors` cover the columns from left to right, and may be of any sizes.

    Raises OverflowError as `coding.encode` does.
    """
    importance = np.concatenate([factor.importance for factor in factors])
    importance = np.clip(importance / np.median(importance), 1e-3, 1e6)

    def rounded_to(target: float | None) -> Floats:
        """What the weights become with their own scales, if all aim at one value."""
        return decode(kind, encode(kind, values, importance, None if target is None else np.full_like(values, target)))

    encoder, rounded, start = _encoder(kind), np.empty_like(values), 0
    if encoder.grid:
        steps, shifts = kernels("grid_gptq").steps_and_shifts(encoder.grid, rounded_to)
    else:
        assert encoder.levels is not None
        # Far targets land on the end codes, which shows each weight's range whatever the type's layout is.
        levels, first, last = encoder.levels, rounded_to(-_FAR), rounded_to(_FAR)
        if not np.allclose(levels, 1 - levels[::-1]):  # asymmetric levels turn with the sign of the scale
            first, last = np.where(last > -first, last, first), np.where(last > -first, first, last)
        is_even, spans = bool(np.allclose(np.diff(levels), levels[1])), last - first
    for factor in factors:
        order = start + factor.order
        columns = values.T[order]
        given = columns, np.zeros_like(columns), factor.upper
        if encoder.grid:
            eights = order[::8] // 8
            found = kernels("grid_gptq").round_block(
                encoder.grid, *given, steps.T[eights], shifts.T[eights], importance[order]
            )
        else:
            found = kernels("gptq").round_block(
                *given, first.T[order], spans.T[order], levels.astype(np.float32), is_even
            )
        rounded.T[order] = found
        start += len(order)
    return encode(kind, values, importance, rounded)


def _encoder(kind: GgmlType) -> BlockEncoder:
    encoder = encoder_of(kind)
    assert isinstance(encoder, BlockEncoder)
    return encoder
