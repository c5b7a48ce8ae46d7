"""GPTQ: round a matrix column by column, and let the later columns make up for each one's error.

Frantar, Ashkboos, Hoefler and Alistarh, 2022, arXiv:2210.17323, with activation order. The loop has the equivalent LDLQ
form (Chee et al., 2023, arXiv:2307.13304), which inverts no Hessian; grid types round eight columns at once, as the
block LDLQ of QuIP# does (Tseng et al., 2024, arXiv:2402.04396). Unlike the paper, we damp far more, and take the scales
from the type's own encoder before any column is rounded: only the codes change.
"""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from gguf_tools.codecs.coding import decode, encoder_of, kernels
from gguf_tools.codecs.encoder import BlockEncoder
from gguf_tools.common.arrays import Bytes, Floats, Indices
from gguf_tools.common.errors import Error
from gguf_tools.container.types import GgmlType
from gguf_tools.planning.importance import column_weights
from gguf_tools.planning.plan import PlannedTensor
from gguf_tools.tensors.input_transform import InputTransform, hadamard_matrix
from gguf_tools.tensors.rounding_error import largest_row_error
from gguf_tools.writing.jobs import encode_rows

from ..measuring.hessians import Hessian
from ..running.devices import Device
from ..running.sites import Site

# Each column's diagonal is raised by these fractions of itself and of the median one. The usual 1% of the mean overfits
# the text badly: other text has other correlations, and uses the columns that this one leaves quiet.
# These were chosen on SmolLM2-135M as Q3_K, by the divergence on other kinds of text.
_OWN_DAMPING, _COMMON_DAMPING = 0.4, 1.3
_COLUMNS_AT_ONCE = 128
_WEIGHTS_IN_A_JOB = 1 << 18
_FAR = 1e15  # beyond the range of any block

# Rounds some columns, given their places in the rounding order, their values, what they carry, and their factor.
_RoundBlock = Callable[[slice, Floats, Floats, Floats], Floats]


@dataclass(frozen=True)
class LdlFactor:
    """What the column loop needs of a Hessian U D Uᵀ, where U is upper triangular with a unit (block) diagonal."""

    upper: torch.Tensor  # [i, j]: how much of the error of the i-th column in `order` the j-th takes
    importance: Floats  # D, by column: the cost of the part of its error that no later column can make up for
    order: Indices
    width: int


def group_width(kind: GgmlType) -> int:
    """The number of neighbouring weights that this type can only round together."""
    return 8 if _encoder(kind).grid else 1


def damped(hessian: Hessian, router: Hessian | None, site: Site) -> torch.Tensor:
    """The Hessian in the order of the weight's columns, regularized so that it holds for other text.

    An expert's, which few tokens made, is first shrunk toward that of its layer's `router`. Raises `Error` if the
    inputs were not finite.
    """
    matrix, count = hessian.matrix(), hessian.count
    if not matrix.diagonal().isfinite().all():
        raise Error(f"The input of {site.parameter} holds NaN or infinity. Check the checkpoint with gguf-check.")
    if router and router is not hessian:
        prior_tokens = len(matrix) // 2
        matrix += _with_diagonal(router.matrix(), matrix.diagonal() * (prior_tokens / count))
        count += prior_tokens
    if not isinstance(site.columns, slice):
        matrix = _permuted(matrix, site.columns)
    diagonal = matrix.diagonal().cpu().numpy()
    # With few tokens for its size, much of the matrix is sampling noise, so it is trusted less.
    sampling_damping = len(matrix) / (4 * count)
    typical = float(np.median(diagonal) + 1e-6 * diagonal.mean()) + 1e-20
    matrix.diagonal().mul_(1 + _OWN_DAMPING + sampling_damping).add_(_COMMON_DAMPING * typical)
    return matrix


def transformed(matrix: torch.Tensor, transform: InputTransform, expert: int) -> torch.Tensor:
    """Change a Hessian, in place, to that of the transformed inputs."""
    scales = torch.from_numpy(transform.scales_of(expert)).to(matrix.device)
    matrix.div_(scales).div_(scales[:, None])
    if (size := transform.block_size) > 1:
        rotation = torch.from_numpy(hadamard_matrix(size)).to(matrix.device)
        for rows in torch.split(matrix, size):
            rows.copy_(((rotation @ rows).view(-1, size) @ rotation).view_as(rows))
    return matrix


def _permuted(matrix: torch.Tensor, order: Indices) -> torch.Tensor:
    places = torch.from_numpy(order.copy()).to(matrix.device)
    return matrix[places[:, None], places]


def ldl_factor(matrix: torch.Tensor, width: int, device: Device) -> LdlFactor:
    """Factorize a damped Hessian, for a type that rounds `width` neighbouring columns together."""
    by_size = np.argsort(-matrix.diagonal().cpu().numpy().reshape(-1, width).sum(1), kind="stable")
    order = (by_size[:, None] * width + np.arange(width)).reshape(-1)
    upper = device.cholesky(_permuted(matrix, order[::-1])).flip(0, 1)
    groups = upper.view(len(upper), -1, width)
    blocks = torch.unflatten(groups, 0, (-1, width)).diagonal(dim1=0, dim2=2).permute(2, 0, 1).cpu().clone()
    inverses = torch.linalg.inv(blocks).to(upper.device)
    for rows in torch.split(groups, 1024):
        rows.copy_(rows * inverses[:, 0] if width == 1 else torch.einsum("rgi,gij->rgj", rows, inverses))
    importance = column_weights(blocks.square().sum(2).flatten().numpy()[np.argsort(order)])
    assert importance is not None  # the damping leaves no zero
    return LdlFactor(upper, importance, order, width)


@dataclass(frozen=True)
class GptqQuantizer:
    """Encodes rows of one matrix, on `threads`. With no `factor`, it rounds to nearest, as an ordinary job would."""

    tensor: PlannedTensor
    factor: LdlFactor | None
    threads: Executor

    def encode(self, originals: Floats, values: Floats) -> Bytes:
        """The blocks for `values`: the source's rows `originals`, or what another method has made of them."""
        targets = None
        if self.factor:
            rounded = self.round_columns(values, self.factor)
            values, targets = clip_outlier_rows(originals, values, rounded, self.tensor.type)
        return self._by_jobs(values, lambda at: self._blocks(values[at], None if targets is None else targets[at]))

    def round_columns(self, values: Floats, factor: LdlFactor) -> Floats:
        """What the weights become if the columns are rounded in their order, passing each error on to later ones."""
        round_block = (self._to_grid if factor.width > 1 else self._to_levels)(values, factor)
        columns, upper = _by_column(values, factor.order), factor.upper
        errors = torch.empty(columns.shape, device=upper.device)
        rounded = np.empty_like(columns)
        for start in range(0, len(columns), _COLUMNS_AT_ONCE):
            block = slice(start, start + _COLUMNS_AT_ONCE)
            # One matmul brings in the errors of all earlier blocks. The kernel passes on those within this one.
            carried = (upper[:start, block].T @ errors[:start]).cpu().numpy()
            found = round_block(block, columns[block], carried, upper[block, block].cpu().contiguous().numpy())
            rounded[factor.order[block]] = found
            errors[block] = torch.from_numpy(columns[block] - found)
        return torch.from_numpy(rounded).T.contiguous().numpy()

    def _to_levels(self, values: Floats, factor: LdlFactor) -> _RoundBlock:
        levels = _encoder(self.tensor.type).levels
        assert levels is not None
        # Far targets land on the end codes, which shows each weight's range whatever the type's layout is.
        first, last = self._rounded_to(values, -_FAR), self._rounded_to(values, _FAR)
        if not np.allclose(levels, 1 - levels[::-1]):  # asymmetric levels turn with the sign of the scale
            first, last = np.where(last > -first, last, first), np.where(last > -first, first, last)
        firsts, spans = _by_column(first, factor.order), _by_column(last - first, factor.order)
        is_even, levels = bool(np.allclose(np.diff(levels), levels[1])), levels.astype(np.float32)
        return lambda block, *arrays: kernels("gptq").round_block(*arrays, firsts[block], spans[block], levels, is_even)

    def _to_grid(self, values: Floats, factor: LdlFactor) -> _RoundBlock:
        grid, kernel = _encoder(self.tensor.type).grid, kernels("grid_gptq")
        found_scales = kernel.steps_and_shifts(grid, partial(self._rounded_to, values))
        importance = factor.importance[factor.order]
        steps, shifts = (_by_column(each, factor.order[::8] // 8) for each in found_scales)

        def round_block(block: slice, *arrays: Floats) -> Floats:
            eights = slice(block.start // 8, block.stop // 8)
            found: Floats = kernel.round_block(grid, *arrays, steps[eights], shifts[eights], importance[block])
            return found

        return round_block

    def _rounded_to(self, values: Floats, target: float | None) -> Floats:
        """What the weights become with the scales of `values`, if all aim at one value."""

        def job(rows: slice) -> Floats:
            targets = None if target is None else np.full_like(values[rows], target)
            return decode(self.tensor.type, self._blocks(values[rows], targets))

        return self._by_jobs(values, job)

    def _blocks(self, values: Floats, targets: Floats | None) -> Bytes:
        return encode_rows(self.tensor, values, self.factor.importance if self.factor else None, targets)

    def _by_jobs(self, values: Floats, job: Callable[[slice], np.ndarray]) -> np.ndarray:
        step = max(_WEIGHTS_IN_A_JOB // values.shape[1], 1)
        return np.concatenate(list(self.threads.map(job, [slice(at, at + step) for at in range(0, len(values), step)])))


def clip_outlier_rows(originals: Floats, values: Floats, targets: Floats, kind: GgmlType) -> tuple[Floats, Floats]:
    """The values and the targets, with each row that has moved too far taken most of the way back, and simply rounded.

    That happens to a small row that makes up for large ones, and where a few inputs are massive. gguf-verify could
    not tell such a row from a wrong one.
    """
    limits = np.float32(0.9 * largest_row_error(kind)) * np.linalg.norm(originals, axis=1)
    distances = np.linalg.norm(targets - originals, axis=1)
    outliers = distances > limits
    if not outliers.any():
        return values, targets
    kept = (0.5 * limits[outliers] / distances[outliers])[:, None]
    values, targets = values.copy(), targets.copy()
    values[outliers] = targets[outliers] = originals[outliers] + kept * (targets[outliers] - originals[outliers])
    return values, targets


def _with_diagonal(matrix: torch.Tensor, diagonal: torch.Tensor) -> torch.Tensor:
    """Keep only the correlations, since a router may see the experts' input through another norm."""
    factors = (diagonal / matrix.diagonal().clamp(min=1e-30)).sqrt()
    return matrix.mul_(factors).mul_(factors[:, None])


def _encoder(kind: GgmlType) -> BlockEncoder:
    encoder = encoder_of(kind)
    assert isinstance(encoder, BlockEncoder)
    return encoder


def _by_column(rows: Floats, order: Indices) -> Floats:
    return torch.from_numpy(rows).T.contiguous()[order].numpy()
