"""GPTQ against a matmul's whole Hessian, a span of columns at a time. `codecs.gptq` has the method and its papers.

A span first takes over the errors of the spans before it, as in block LDLQ, and only then are its scales searched for.
Scales that are fitted beforehand, as the paper's static groups are, lose their fit, which costs 4 to 5%.
Weights are [matrix, row, column], with a matrix for each expert, and stay on the device.
"""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gguf_tools.codecs.coding import decode
from gguf_tools.codecs.gptq import encode_span
from gguf_tools.container.types import GgmlType
from gguf_tools.planning.importance import column_weights
from gguf_tools.planning.plan import PlannedTensor
from gguf_tools.tensors.rounding_error import largest_matrix_error, largest_row_error
from gguf_tools.writing.jobs import encode_rows, unfit

from ..running.matmuls import product
from .ldl import BlockLdl, Span
from .on_device import rounding
from .on_device.layouts import LAYOUTS

_FAINTEST_ROW = 1e-3  # below this norm, F16 scales run out of digits, which gguf-verify allows for
_FEWEST_ROWS_IN_A_JOB, _MOST_ROWS_IN_A_JOB = 64, 1024


class Encoded(NamedTuple):
    """Rows as blocks, and what those decode to."""

    blocks: Tensor
    values: Tensor


@dataclass(frozen=True)
class GptqQuantizer:
    """Encodes rows of the matrices that `ldl` is for. Our kernels run on `threads`."""

    tensor: PlannedTensor
    ldl: BlockLdl
    threads: Executor

    def encode(self, originals: Tensor, values: Tensor) -> Encoded:
        """`values` are the source's rows `originals`, or what another method has made of them.

        Raises `Error` if they are not finite, or too large for the type.
        """
        try:
            encoded = self._round_spans(values)
            self._clip_outlier_rows(originals, encoded)
        except OverflowError:
            raise unfit(self.tensor, originals.cpu().numpy()) from None
        return encoded

    def _round_spans(self, values: Tensor) -> Encoded:
        spans, length = self.ldl.spans, values.shape[2]
        size = spans[0].hessians.shape[1]
        values = _in_order(torch.nn.functional.pad(values, (0, -length % size)), self.ldl.order)
        errors, blocks = torch.empty_like(values), list[Tensor]()
        for at, span in reversed(list(enumerate(spans))):
            columns = slice(at * size, (at + 1) * size)
            carried = product(errors[..., columns.stop :], span.feedback) if blocks else 0
            own_blocks, rounded = self._round_span(values[..., columns] + carried, span)
            errors[..., columns] = values[..., columns] - rounded
            blocks.append(own_blocks)
        back = self.ldl.order.argsort(1)
        return Encoded(
            _in_order(torch.cat(blocks[::-1], 2), back)[..., : self.tensor.type.bytes_for(length)],
            _in_order(values.sub_(errors), back)[..., :length],
        )

    def _round_span(self, targets: Tensor, span: Span) -> tuple[Tensor, Tensor]:
        kind = self.tensor.type
        if not span.device.is_host and kind in LAYOUTS:
            packed, decoded = span.device.in_one_launch(rounding.encode_span, kind, targets, *span.device_factors)
            return packed, decoded
        count, rows, _ = targets.shape
        step = min(max(-(-count * rows // torch.get_num_threads()), _FEWEST_ROWS_IN_A_JOB), _MOST_ROWS_IN_A_JOB)
        jobs = [
            self.threads.submit(encode_span, kind, matrix[at : at + step], factor)
            for matrix, factor in zip(targets.cpu().numpy(), span.host_factors(kind), strict=True)
            for at in range(0, rows, step)
        ]
        blocks, rounded = (np.concatenate(each) for each in zip(*(job.result() for job in jobs), strict=True))
        return _like(targets, blocks).view(count, rows, -1), _like(targets, rounded).view(count, rows, -1)

    def _clip_outlier_rows(self, originals: Tensor, encoded: Encoded) -> None:
        """Take rows that have moved too far most of the way back, and simply round them.

        That happens to a small row that makes up for large ones, and where a few inputs are massive. gguf-verify could
        not tell such a row from a wrong one.
        """
        kind, moves = self.tensor.type, encoded.values - originals
        limits, distances = 0.9 * largest_row_error(kind) * _norms(originals), _norms(moves)
        outliers = (distances > limits) | ~(distances + limits).isfinite()
        for matrix in outliers.any(1).nonzero().flatten().tolist():
            rows = matrix, outliers[matrix].nonzero().flatten()
            if not (distances + limits)[rows].isfinite().all():
                raise OverflowError(kind.name)
            clipped = originals[rows] + (0.5 * limits[rows] / distances[rows])[:, None] * moves[rows]
            importance = column_weights(self.ldl.diagonal[matrix].cpu().numpy())
            blocks = encode_rows(self.tensor, clipped.cpu().numpy(), importance)
            encoded.blocks[rows], encoded.values[rows] = _like(moves, blocks), _like(moves, decode(kind, blocks))


def are_near_enough(originals: Tensor, rounded: Tensor, kind: GgmlType) -> list[bool]:
    """Whether each matrix keeps to gguf-verify's limits, as a whole and in each row, with a small margin."""
    sizes, distances = _norms(originals), _norms(rounded - originals) / 0.99
    keeps_as_a_whole = _norms(distances) <= largest_matrix_error(kind) * _norms(sizes)
    keeps_each_row = ((distances <= largest_row_error(kind) * sizes) | (sizes <= _FAINTEST_ROW)).all(1)
    return (keeps_as_a_whole & keeps_each_row).tolist()


def _in_order(rows: Tensor, order: Tensor) -> Tensor:
    """A copy, with each matrix's spans in its own order."""
    spans = torch.unflatten(rows, 2, (order.shape[1], -1))
    if len(order) == 1:  # five times as fast on a CPU
        return spans.index_select(2, order[0]).flatten(2)
    return spans.gather(2, order[:, None, :, None].expand_as(spans)).flatten(2)


def _like(tensor: Tensor, array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).to(tensor.device)


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1)
    return norms
