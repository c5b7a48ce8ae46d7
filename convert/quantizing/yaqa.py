"""Let the rows of Q and K make up for each other's rounding errors, as GPTQ lets their columns.

After YAQA (Tseng, Sun and De Sa, 2025, arXiv:2505.22988), which rounds against a Kronecker-factored Hessian of the KL
divergence. Ours is cheaper: the input side is GPTQ's Hessian, and the output side is the Fisher of the outputs within
bands of neighbouring rows, with no power iteration. Each step of rows is rounded whole by GPTQ before the next.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gguf_tools.common.arrays import Bytes, Floats, Indices
from gguf_tools.container.types import GgmlType

from ..measuring.fisher import BAND, Fisher

_DAMPING = 0.5  # of each row's own diagonal, and of the median one
_ROWS_IN_A_STEP = 16


@dataclass(frozen=True)
class RowStep:
    """Some rows that are rounded together, and take `factor @ errors[earlier]` from the rows before them."""

    rows: Indices
    earlier: Indices
    factor: Floats


def bands_of(fisher: Fisher, parameter: str, outputs: Indices) -> list[list[RowStep]]:
    """The steps of each band of rows, which give these outputs of `parameter`. Empty if no gradient came this way."""
    blocks = {at: fisher.of_outputs(parameter, outputs[at : at + BAND]) for at in range(0, len(outputs), BAND)}
    return [row_steps(block, first) for first, block in blocks.items() if block is not None]


def row_steps(fisher: NDArray[np.float64], first: int) -> list[RowStep]:
    """The steps for a band of rows that begins at `first`, from the sum of g gᵀ over the gradients g of its outputs."""
    diagonal = fisher.diagonal()
    order = np.argsort(-diagonal, kind="stable")
    damped = fisher + np.diag(_DAMPING * (diagonal + np.median(diagonal)) + 1e-6 * diagonal.mean() + 1e-60)
    upper = np.linalg.cholesky(damped[order[::-1, None], order[::-1]])[::-1, ::-1]
    steps = []
    for start in range(0, len(order), _ROWS_IN_A_STEP):
        own = slice(start, start + _ROWS_IN_A_STEP)
        factor = np.linalg.solve(upper[own, own].T, upper[:start, own].T)
        steps.append(RowStep(first + order[own], first + order[:start], factor.astype(np.float32)))
    return steps


def encode_in_steps(
    values: Floats,
    bands: Sequence[Sequence[RowStep]],
    kind: GgmlType,
    encode: Callable[[Floats, Floats], tuple[Bytes, Floats]],
) -> Bytes:
    """The blocks for `values`. `encode` is given one step of every band: the source's rows, and those to aim at."""
    blocks, errors = np.empty((len(values), kind.bytes_for(values.shape[1])), np.uint8), np.empty_like(values)
    for together in itertools.zip_longest(*bands):
        steps = [step for step in together if step]
        rows = np.concatenate([step.rows for step in steps])
        moved = np.concatenate([values[step.rows] + step.factor @ errors[step.earlier] for step in steps])
        blocks[rows], rounded = encode(values[rows], moved)
        errors[rows] = values[rows] - rounded
    return blocks
