"""Quantize with error feedback (GPTQ's method). The scales are found as usual; only other codes are picked."""

import logging
from collections.abc import Collection, Iterator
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

from ..running.bookmark import Bookmark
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
    choices: list[Choice], prepared: Prepared, scratch: Scratch, progress: Progress | None, bookmark: Bookmark | None
) -> list[Choice]:
    """The same choices, with each weight that is to be quantized already encoded, by error feedback.

    A matrix is encoded as soon as the text has passed it, and its blocks wait in `scratch`. With a `bookmark`, the
    layers that an earlier run finished are found there. Raises `Error` if a weight's input is not finite.
    """
    planned = [tensor for choice in choices for tensor in choice.values()]
    # Without repeats, since several outputs may want the same tensor.
    wanted = list(
        dict.fromkeys(it for it in planned if it.name in prepared.sites and it.type.block > 1 and not it.copied)
    )
    encoder = _Encoder(wanted, prepared, scratch, bookmark.notes if bookmark and bookmark.done else [])
    if wanted:
        logger.info("Encoding %d weights with error feedback", len(wanted))
        prepared.runner.watch(
            prepared.batches,
            encoder.hessians,
            after_layer=encoder.encode_layer,
            after_expert=encoder.encode_expert,
            progress=progress,
            bookmark=bookmark,
        )
    done = encoder.results()
    return [{name: done.get(tensor, tensor) for name, tensor in choice.items()} for choice in choices]


@dataclass
class _Work:
    """A weight to encode, and where in the scratch file its blocks go."""

    tensor: PlannedTensor
    site: Site
    offset: int
    experts_left: set[int]


class _Encoder:
    """Encodes matrices, and frees their Hessians. It keeps the last factorization, since Q, K and V share theirs."""

    def __init__(self, tensors: list[PlannedTensor], prepared: Prepared, scratch: Scratch, finished: list[int]) -> None:
        self._device = prepared.runner.device
        self._scratch = scratch
        self._latest: dict[Hessian, _Feedback] = {}
        self._works = []
        for tensor in tensors:
            site = prepared.sites[tensor.name]
            self._works.append(_Work(tensor, site, scratch.reserve(tensor.size), set(range(site.source.matrices))))
        for number in finished:
            self._works[number].experts_left.clear()
        self.hessians = Hessians({work.site.parameter for work in self._works})

    def encode_expert(self, parameters: Collection[str], expert: int) -> None:
        """Encode one expert's matrices."""
        for work in self._works:
            if work.site.parameter in parameters and expert in work.experts_left:
                self._encode(work, expert)
        self.hessians.drop(parameters, expert)

    def encode_layer(self, _parameters: Collection[str]) -> list[int]:
        """Encode what is left of each weight that has seen a token. Gives the numbers of all the finished weights."""
        seen = {parameter for parameter, _ in self.hessians.found}
        for work in self._works:
            if work.site.parameter in seen or len(work.experts_left) < work.site.source.matrices:
                for expert in sorted(work.experts_left):
                    self._encode(work, expert)
        self.hessians.clear()
        self._latest = {}
        self._scratch.sync()
        return [number for number, work in enumerate(self._works) if not work.experts_left]

    def results(self) -> dict[PlannedTensor, PlannedTensor]:
        """For each finished weight, a tensor that is copied from the scratch file."""
        results = {}
        for work in self._works:
            if not work.experts_left:
                tensor = work.tensor
                stored = Stored(
                    origin=tensor.name,
                    shape=tensor.source.shape,
                    stored_as=tensor.type.name,
                    packing=Packing(tensor.type),
                    storage=self._scratch,
                    offset=work.offset,
                )
                results[tensor] = replace(tensor, encoded=stored)
        return results

    def _encode(self, work: _Work, expert: int) -> None:
        offset = work.offset + expert * work.tensor.size // work.site.source.matrices
        for blocks in _encoded(work.tensor, expert, self._feedback_for(work.site, expert)):
            self._scratch.write(offset, blocks)
            offset += blocks.nbytes
        work.experts_left.remove(expert)

    def _feedback_for(self, site: Site, expert: int) -> _Feedback | None:
        hessian = self.hessians.found.get((site.parameter, expert))
        if hessian is None:  # no token reached this expert
            return None
        if hessian not in self._latest:
            self._latest = {}  # before the next one is made
            self._latest[hessian] = _factorized(hessian, site, self._device)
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
    matrix = device.cholesky(matrix)  # each step frees the one before, which is 1.4 GB for 18,432 columns
    upper = matrix.flip(0, 1)  # in rounding order, the Hessian is upper @ upper.T
    return _Feedback(column_weights(diagonal + common_damping), order, upper.div_(upper.diagonal().clone()))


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
