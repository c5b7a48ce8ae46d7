"""GPTQ against a matmul's whole Hessian, a span of columns at a time. `codecs.gptq` has the method and its papers.

A span first takes over the errors of the spans before it, as in block LDLQ, and only then are its scales searched for.
Scales that are fitted beforehand, as the paper's static groups are, lose their fit, which costs 4 to 5%.
"""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from gguf_tools.codecs.coding import decode
from gguf_tools.codecs.gptq import Factor, encode_span, factorize, group_width
from gguf_tools.common.arrays import Bytes, Floats
from gguf_tools.container.types import GgmlType
from gguf_tools.planning.importance import column_weights
from gguf_tools.planning.plan import PlannedTensor
from gguf_tools.tensors.rounding_error import largest_matrix_error, largest_row_error
from gguf_tools.writing.jobs import encode_rows, unfit

from ..running.devices import Device

_Result = TypeVar("_Result")
_SPAN = 256  # the longest block of any type
_FAINTEST_ROW = 1e-3  # below this norm, F16 scales run out of digits, which gguf-verify allows for
_FEWEST_ROWS_IN_A_JOB, _MOST_ROWS_IN_A_JOB = 128, 1024


@dataclass(frozen=True)
class Span:
    """Neighbouring columns, which are rounded together."""

    columns: slice
    feedback: torch.Tensor  # [i, j]: how much its j-th column takes of the error of the i-th that was rounded before
    hessian: np.ndarray  # the cost of those of its errors that no later span can make up for
    _factors: dict[int, Factor] = field(default_factory=dict)

    def factor(self, kind: GgmlType) -> Factor:
        """What its columns need to make up for each other."""
        width = group_width(kind)
        if width not in self._factors:
            self._factors[width] = factorize(self.hessian, width)
        return self._factors[width]


@dataclass(frozen=True)
class BlockLdl:
    """The block LDL decomposition of a Hessian. It serves every type."""

    spans: list[Span]  # in the order of rounding: first those that matter most
    diagonal: Floats


def block_ldl(hessian: torch.Tensor, device: Device) -> BlockLdl:
    """Decompose a damped Hessian."""
    diagonal = hessian.diagonal().cpu().numpy().copy()
    cuts = [slice(start, min(start + _SPAN, len(diagonal))) for start in range(0, len(diagonal), _SPAN)]
    cuts.sort(key=lambda cut: float(diagonal[cut].mean()))  # Cholesky's last columns are rounded first
    hessian = torch.cat([torch.cat([hessian[rows, columns] for columns in cuts], 1) for rows in cuts])
    lower, spans, stop = device.cholesky(hessian), [], len(diagonal)
    del hessian  # 1.4 GB for 18,432 columns
    for cut in reversed(cuts):
        start = stop - (cut.stop - cut.start)
        own = lower[start:stop, start:stop].cpu().double()
        inverse = torch.linalg.inv(own).float().to(lower.device)
        spans.append(Span(cut, lower[stop:, start:stop] @ inverse, (own @ own.T).numpy()))
        stop = start
    return BlockLdl(spans, diagonal)


@dataclass(frozen=True)
class GptqQuantizer:
    """Encodes rows of one matrix, on `threads`. With no `ldl`, it rounds to nearest, as an ordinary job would."""

    tensor: PlannedTensor
    ldl: BlockLdl | None
    threads: Executor

    def encode(self, originals: Floats, values: Floats) -> tuple[Bytes, Floats]:
        """The blocks for `values`, and about what they decode to.

        `values` are the source's rows `originals`, or what another method has made of them.
        """
        if self.ldl is None:
            return np.concatenate(self._by_jobs(partial(encode_rows, self.tensor, weights=None), values)), values
        try:
            blocks, rounded = self._round_spans(values, self.ldl)
        except OverflowError:
            raise unfit(self.tensor, originals) from None
        outliers, clipped = clip_outlier_rows(originals, rounded, self.tensor.type)
        if len(clipped):
            blocks[outliers] = encode_rows(self.tensor, clipped, column_weights(self.ldl.diagonal))
            rounded[outliers] = clipped
        return blocks, rounded

    def _round_spans(self, values: Floats, ldl: BlockLdl) -> tuple[Bytes, Floats]:
        kind, (rows, length) = self.tensor.type, values.shape
        blocks, rounded = np.empty((rows, kind.bytes_for(length)), np.uint8), np.empty_like(values)
        errors = torch.empty(values.shape, device=ldl.spans[0].feedback.device)  # filled from the right
        for span in ldl.spans:
            own, done = values[:, span.columns], length - len(span.feedback)
            targets = own + (errors[:, done:] @ span.feedback).cpu().numpy()
            pieces, found = zip(
                *self._by_jobs(partial(encode_span, kind, factor=span.factor(kind)), targets), strict=True
            )
            np.concatenate(
                pieces, out=blocks[:, kind.bytes_for(span.columns.start) : kind.bytes_for(span.columns.stop)]
            )
            np.concatenate(found, out=rounded[:, span.columns])
            errors[:, done - own.shape[1] : done] = torch.from_numpy(own - rounded[:, span.columns])
        return blocks, rounded

    def _by_jobs(self, job: Callable[[Floats], _Result], rows: Floats) -> list[_Result]:
        step = min(max(-(-len(rows) // torch.get_num_threads()), _FEWEST_ROWS_IN_A_JOB), _MOST_ROWS_IN_A_JOB)
        return list(self.threads.map(job, [rows[at : at + step] for at in range(0, len(rows), step)]))


def clip_outlier_rows(originals: Floats, rounded: Floats, kind: GgmlType) -> tuple[np.ndarray, Floats]:
    """Which rows have moved too far, and those rows taken most of the way back, to be simply rounded.

    That happens to a small row that makes up for large ones, and where a few inputs are massive. gguf-verify could
    not tell such a row from a wrong one.
    """
    moves = rounded - originals
    limits, distances = 0.9 * largest_row_error(kind) * _norms(originals), _norms(moves)
    outliers = distances > limits
    kept = (0.5 * limits[outliers] / distances[outliers])[:, None]
    return outliers, np.asarray(originals[outliers] + kept * moves[outliers], np.float32)


def is_near_enough(originals: Floats, blocks: Bytes, kind: GgmlType) -> bool:
    """Whether these rows keep to gguf-verify's limits, for a matrix and for each row, with a small margin."""
    sizes, distances = _norms(originals), _norms(decode(kind, blocks) - originals) / 0.99
    keeps_as_a_whole = np.linalg.norm(distances) <= largest_matrix_error(kind) * np.linalg.norm(sizes)
    return bool(keeps_as_a_whole and (distances <= largest_row_error(kind) * sizes)[sizes > _FAINTEST_ROW].all())


def _norms(rows: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows)))
