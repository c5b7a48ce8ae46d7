"""Quantize with error feedback (GPTQ's method). The scales are found as usual; only other codes are picked."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from gguf_tools.codecs.coding import decode, encoder_of, kernels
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
from .moments import Gram, Grams
from .prepared import Prepared

# Each column's diagonal is raised by these shares of itself and of the median one. The usual 1% of the mean overfits
# the text badly: other text has other correlations, and uses the columns that this one leaves quiet.
_OWN_DAMPING, _COMMON_DAMPING = 0.3, 0.5
_BLOCK = 128
_WEIGHTS_AT_ONCE = 1 << 23
_FAR = 1e15


@dataclass(frozen=True)
class _Feedback:
    importance: Floats | None
    order: Indices  # the columns that matter most are rounded first, while there are others to make up for them
    shares: torch.Tensor  # [i, j]: how much of the error of the i-th in that order the j-th takes


def with_feedback(
    choices: list[Choice], prepared: Prepared, scratch: Scratch, progress: Progress | None
) -> list[Choice]:
    """Encode each weight as soon as the text has passed its layer, and keep the blocks in `scratch`."""
    sites, device = prepared.sites, prepared.runner.device
    forms = (
        it for choice in choices for it in choice.values() if it.name in sites and it.type.block > 1 and not it.copied
    )
    waiting, done = dict.fromkeys(forms), {}
    grams = Grams({sites[tensor.name].parameter for tensor in waiting})

    def encode_seen() -> None:
        seen = {parameter for parameter, _ in grams.found}
        latest: dict[Gram, _Feedback] = {}
        for tensor in [tensor for tensor in waiting if sites[tensor.name].parameter in seen]:
            site, offset = sites[tensor.name], scratch.size
            for expert in range(site.source.matrices):
                if (gram := grams.found.get((site.parameter, expert))) and gram not in latest:
                    latest = {gram: _feedback(gram, site, device)}
                for blocks in _encoded(tensor, expert, latest[gram] if gram else None):
                    scratch.append(blocks)
            stored = Stored(
                origin=tensor.name,
                shape=tensor.source.shape,
                stored_as=tensor.type.name,
                packing=Packing(tensor.type),
                storage=scratch,
                offset=offset,
            )
            done[tensor] = replace(tensor, encoded=stored)
            del waiting[tensor]
        grams.clear()

    if waiting:
        for _ in prepared.runner.outputs(
            prepared.batches, watcher=grams, after_layer=encode_seen, logits=False, progress=progress
        ):
            pass
    return [{name: done.get(tensor, tensor) for name, tensor in choice.items()} for choice in choices]


def _feedback(gram: Gram, site: Site, device: Device) -> _Feedback:
    matrix = gram.matrix()
    columns = np.arange(len(matrix))[site.columns]
    diagonal = matrix.diagonal().cpu().numpy()[columns]
    if not np.isfinite(diagonal).all():
        raise Error(f"The input of {site.parameter} holds NaN or infinity. Check the checkpoint with gguf-check.")
    common = float(_COMMON_DAMPING * np.median(diagonal) + 1e-6 * diagonal.mean()) + 1e-20
    order = np.argsort(-diagonal, kind="stable")
    backwards = torch.from_numpy(columns[order[::-1]]).to(matrix.device)
    matrix = matrix[backwards[:, None], backwards]
    # With few tokens for its size, much of the matrix is chance, so it is trusted less.
    matrix.diagonal().mul_(1 + _OWN_DAMPING + len(matrix) / (4 * gram.count)).add_(common)
    upper = device.cholesky(matrix).flip(0, 1)  # in rounding order, matrix = upper @ upper.T
    return _Feedback(column_weights(diagonal + common), order, upper / upper.diagonal())


def _encoded(tensor: PlannedTensor, expert: int, feedback: _Feedback | None) -> Iterator[Bytes]:
    source, levels = tensor.source, encoder_of(tensor.type).LEVELS
    first, last = expert * source.matrix_rows, (expert + 1) * source.matrix_rows
    for start in range(first, last, step := max(_WEIGHTS_AT_ONCE // source.row_length, 1)):
        values = source.floats(start, min(start + step, last)) / np.float32(
            tensor.divisors[expert] if tensor.divisors else 1
        )
        encoded = partial(encode_rows, tensor, values, feedback.importance if feedback else None)
        if feedback is None or levels is None:
            yield encoded()
            continue
        # Far targets land on the end codes, which shows each weight's range whatever the type's layout is.
        low, high = (decode(tensor.type, encoded(np.full_like(values, far))) for far in (-_FAR, _FAR))
        yield encoded(_rounded(values, low, high - low, levels, feedback))


def _rounded(values: Floats, low: Floats, span: Floats, levels: Floats, feedback: _Feedback) -> Floats:
    shares, is_even = feedback.shares, np.allclose(np.diff(levels), levels[1])
    columns, lows, spans = (torch.from_numpy(it).T.contiguous()[feedback.order].numpy() for it in (values, low, span))
    errors, rounded = torch.empty(columns.shape, device=shares.device), np.empty_like(columns)
    for start in range(0, len(columns), _BLOCK):
        block = slice(start, start + _BLOCK)
        carried = (shares[:start, block].T @ errors[:start]).cpu().numpy()
        within = shares[block, block].cpu().contiguous().numpy()
        found = kernels("feedback").round_block(
            columns[block], carried, within, lows[block], spans[block], levels.astype(np.float32), is_even
        )
        rounded[feedback.order[block]] = found
        errors[block] = torch.from_numpy(columns[block] - found)
    return torch.from_numpy(rounded).T.contiguous().numpy()
