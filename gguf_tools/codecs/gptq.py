"""GPTQ without torch, for a Hessian that is block diagonal: later columns make up for each one's rounding error.

Frantar, Ashkboos, Hoefler and Alistarh, 2022, arXiv:2210.17323, with activation order. The loop has the equivalent LDLQ
form (Chee et al., 2023, arXiv:2307.13304), which inverts no Hessian; grid types round eight columns at once, as the
block LDLQ of QuIP# does (Tseng et al., 2024, arXiv:2402.04396).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..common.arrays import Bytes, Floats, Indices
from ..container.types import GgmlType
from .coding import decode, encode, encoder_of, kernels
from .encoder import BlockEncoder

_FAR = np.float32(1e15)  # beyond the range of any block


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
    importance = np.clip(importance / np.median(importance), 1e-3, 1e6)  # the range that the encoders take
    return Factor(order, np.asfortranarray(unit, np.float32), importance.astype(np.float32))


def encode_gptq(kind: GgmlType, values: Floats, factors: Sequence[Factor]) -> Bytes:
    """Encode rows of a type with blocks. `factors` cover the columns from left to right, each in whole blocks.

    Raises OverflowError as `coding.encode` does.
    """
    ends = np.cumsum([len(factor.order) for factor in factors])
    spans = zip(np.split(values, ends[:-1], axis=1), factors, strict=True)
    return np.hstack([encode_span(kind, np.ascontiguousarray(span), factor)[0] for span, factor in spans])


def encode_span(kind: GgmlType, values: Floats, factor: Factor) -> tuple[Bytes, Floats]:
    """The blocks for the columns of one factor, and what they decode to. The type's own encoder finds the scales."""

    def rounded_to(targets: Floats | float | None) -> Floats:
        """What the weights become with their own scales, if they aim at other values."""
        spread = None if targets is None else np.broadcast_to(np.float32(targets), values.shape)
        return decode(kind, encode(kind, values, factor.importance, spread))

    encoder = _encoder(kind)
    if encoder.grid:
        kernel = kernels("grid_gptq")
        scales = kernel.steps_and_shifts(encoder.grid, rounded_to)
        rounded = kernel.round_columns(encoder.grid, values, factor.order, factor.upper, *scales, factor.importance)
    else:
        levels, kernel = encoder.levels, kernels("gptq")
        assert levels is not None
        # Far targets land on the end codes, which shows each weight's range whatever the type's layout is.
        ends = rounded_to(np.tile([-_FAR, _FAR], values.shape[1] // 2))
        first, last = ends[:, :: kernel.GROUP], ends[:, 1 :: kernel.GROUP]
        is_symmetric, is_even = _shape_of_levels(encoder)
        if not is_symmetric:  # such levels turn with the sign of the scale
            first, last = np.where(last > -first, last, first), np.where(last > -first, first, last)
        given = values, factor.order, factor.upper, first, last - first
        rounded = kernel.round_columns(*given, levels.astype(np.float32), is_even)
    return encode(kind, values, factor.importance, rounded), rounded


@cache
def _shape_of_levels(encoder: BlockEncoder) -> tuple[bool, bool]:
    """Whether they are symmetric, and whether they are evenly spaced."""
    levels = encoder.levels
    assert levels is not None
    return bool(np.allclose(levels, 1 - levels[::-1])), bool(np.allclose(np.diff(levels), levels[1]))


def _encoder(kind: GgmlType) -> BlockEncoder:
    encoder = encoder_of(kind)
    assert isinstance(encoder, BlockEncoder)
    return encoder
