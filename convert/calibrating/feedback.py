"""Quantize with error feedback (GPTQ's method). The scales are found as usual; only other codes are picked."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from gguf_tools.codecs.coding import decode, kernels, levels_of
from gguf_tools.common.arrays import Bytes, Floats, Indices
from gguf_tools.common.errors import Error
from gguf_tools.options import Progress
from gguf_tools.planning.draft import Choice
from gguf_tools.planning.importance import column_weights
from gguf_tools.planning.plan import PlannedTensor
from gguf_tools.storage.scratch import Scratch
from gguf_tools.tensors.sources import Packing, Stored
from gguf_tools.writing.jobs import encode_rows

from ..running.devices import Device
from ..running.sites import Site
from .moments import Hessian, Hessians
from .prepared import Prepared

logger = logging.getLogger(__name__)

# Each column's diagonal is raised by these shares of itself and of the median one. The usual 1% of the mean overfits
# the text badly: other text has other correlations, and uses the columns that this one leaves quiet.
_OWN_DAMPING, _COMMON_DAMPING = 0.3, 0.5
_COLUMNS_AT_ONCE = 128
_WEIGHTS_AT_ONCE = 1 << 23
_FAR = 1e15  # beyond the range of any block


@dataclass(frozen=True)
class _Feedback:
    """What rounding needs of one Hessian."""

    importance: Floats | None
    order: Indices  # the columns that matter most are rounded first, while there are others to make up for them
    shares: torch.Tensor  # [i, j]: how much of the error of the i-th in that order the j-th takes


def with_feedback(
    choices: list[Choice], prepared: Prepared, scratch: Scratch, progress: Progress | None
) -> list[Choice]:
    """The same choices, with each weight that is to be quantized already encoded, by error feedback.

    A weight is encoded as soon as the text has passed its layer, and its blocks wait in `scratch`. Raises `Error` if
    a weight's input is not finite.
    """
    sites = prepared.sites
    planned = [tensor for choice in choices for tensor in choice.values()]
    # An ordered set, since several outputs may want the same tensor.
    waiting = dict.fromkeys(
        tensor for tensor in planned if tensor.name in sites and tensor.type.block > 1 and not tensor.copied
    )
    done: dict[PlannedTensor, PlannedTensor] = {}
    hessians = Hessians({sites[tensor.name].parameter for tensor in waiting})

    def encode_layer() -> None:
        seen = {parameter for parameter, _ in hessians.found}
        encoder = _LayerEncoder(hessians, prepared.runner.device, scratch)
        for tensor in list(waiting):
            if sites[tensor.name].parameter in seen:
                done[tensor] = encoder.encode(tensor, sites[tensor.name])
                del waiting[tensor]
        hessians.clear()

    if waiting:
        logger.info("Encoding %d weights with error feedback", len(waiting))
        prepared.runner.watch(prepared.batches, hessians, after_layer=encode_layer, progress=progress)
    return [{name: done.get(tensor, tensor) for name, tensor in choice.items()} for choice in choices]


class _LayerEncoder:
    """Encodes one layer's weights. It keeps the last factorization, since Q, K and V share theirs."""

    def __init__(self, hessians: Hessians, device: Device, scratch: Scratch) -> None:
        self._hessians = hessians
        self._device = device
        self._scratch = scratch
        self._latest: dict[Hessian, _Feedback] = {}

    def encode(self, tensor: PlannedTensor, site: Site) -> PlannedTensor:
        """Append the tensor's blocks to the scratch file, and give a tensor that is copied from there."""
        offset = self._scratch.size
        for expert in range(site.source.matrices):
            for blocks in _encoded(tensor, expert, self._feedback_for(site, expert)):
                self._scratch.append(blocks)
        stored = Stored(
            origin=tensor.name,
            shape=tensor.source.shape,
            stored_as=tensor.type.name,
            packing=Packing(tensor.type),
            storage=self._scratch,
            offset=offset,
        )
        return replace(tensor, encoded=stored)

    def _feedback_for(self, site: Site, expert: int) -> _Feedback | None:
        hessian = self._hessians.found.get((site.parameter, expert))
        if hessian is None:  # no token reached this expert
            return None
        if hessian not in self._latest:
            self._latest = {hessian: _factorized(hessian, site, self._device)}
        return self._latest[hessian]


def _factorized(hessian: Hessian, site: Site, device: Device) -> _Feedback:
    matrix = hessian.matrix()
    columns = np.arange(len(matrix))[site.columns]
    diagonal = matrix.diagonal().cpu().numpy()[columns]
    if not np.isfinite(diagonal).all():
        raise Error(f"The input of {site.parameter} holds NaN or infinity. Check the checkpoint with gguf-check.")
    order = np.argsort(-diagonal, kind="stable")

    # Cholesky gives a lower triangle. Factorizing in reverse order and flipping gives the upper one that is needed.
    backwards = torch.from_numpy(columns[order[::-1]]).to(matrix.device)
    matrix = matrix[backwards[:, None], backwards]
    # With few tokens for its size, much of the matrix is chance, so it is trusted less.
    sampling_damping = len(matrix) / (4 * hessian.count)
    common_damping = float(_COMMON_DAMPING * np.median(diagonal) + 1e-6 * diagonal.mean()) + 1e-20
    matrix.diagonal().mul_(1 + _OWN_DAMPING + sampling_damping).add_(common_damping)
    upper = device.cholesky(matrix).flip(0, 1)  # in rounding order, matrix = upper @ upper.T
    return _Feedback(column_weights(diagonal + common_damping), order, upper / upper.diagonal())


def _encoded(tensor: PlannedTensor, expert: int, feedback: _Feedback | None) -> Iterator[Bytes]:
    """The blocks of one expert's matrix, some rows at a time."""
    source, levels = tensor.source, levels_of(tensor.type)
    divisor = np.float32(tensor.divisors[expert] if tensor.divisors else 1)
    importance = feedback.importance if feedback else None
    first, last = expert * source.matrix_rows, (expert + 1) * source.matrix_rows
    step = max(_WEIGHTS_AT_ONCE // source.row_length, 1)
    for start in range(first, last, step):
        values = source.floats(start, min(start + step, last)) / divisor
        # The scales always come from `values`. Given targets, it rounds those to codes in their place.
        encode = partial(encode_rows, tensor, values, importance)
        if feedback is None or levels is None:
            yield encode()
            continue
        # Far targets land on the end codes, which shows each weight's range whatever the type's layout is.
        low = decode(tensor.type, encode(np.full_like(values, -_FAR)))
        high = decode(tensor.type, encode(np.full_like(values, _FAR)))
        yield encode(_rounded(values, low, high - low, levels, feedback))


def _rounded(values: Floats, low: Floats, span: Floats, levels: Floats, feedback: _Feedback) -> Floats:
    """Round each value to one of `low + span * levels`, a column at a time, passing each error on to later columns."""

    def columns_in_order(rows: Floats) -> Floats:
        return torch.from_numpy(rows).T.contiguous()[feedback.order].numpy()

    columns, lows, spans = columns_in_order(values), columns_in_order(low), columns_in_order(span)
    shares = feedback.shares
    evenly_spaced = np.allclose(np.diff(levels), levels[1])
    errors = torch.empty(columns.shape, device=shares.device)
    rounded = np.empty_like(columns)
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        block = slice(start, start + _COLUMNS_AT_ONCE)
        # One matmul brings in the errors of all earlier blocks. The kernel passes on those within this one.
        carried = (shares[:start, block].T @ errors[:start]).cpu().numpy()
        within = shares[block, block].cpu().contiguous().numpy()
        found = kernels("feedback").round_block(
            columns[block], carried, within, lows[block], spans[block], levels.astype(np.float32), evenly_spaced
        )
        rounded[feedback.order[block]] = found
        errors[block] = torch.from_numpy(columns[block] - found)
    return torch.from_numpy(rounded).T.contiguous().numpy()
