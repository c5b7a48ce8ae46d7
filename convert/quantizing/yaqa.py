"""Let the rows of Q and K make up for each other's rounding errors, as GPTQ lets their columns.

After YAQA (Tseng, Sun and De Sa, 2025, arXiv:2505.22988), which rounds against a Kronecker-factored Hessian of the KL
divergence. Ours is cheaper: the input side is GPTQ's Hessian, and the output side is the Fisher of the outputs within
bands of neighbouring rows, with no power iteration. Each step of rows is rounded whole by GPTQ before the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gguf_tools.common.arrays import Floats, Indices

from ..measuring.fisher import BAND, Fisher
from .gptq import Encoded

_DAMPING = 0.5  # of each row's own diagonal, and of the median one
_ROWS_IN_A_STEP = 16


@dataclass(frozen=True)
class Band:
    """Neighbouring rows. A short band is filled up with rows of zeros, which come last."""

    order: Indices  # of rounding
    feedback: Floats  # [i, j]: how much the i-th row in that order takes of the j-th's error, from an earlier step


def bands_of(fisher: Fisher, parameter: str, outputs: Indices) -> list[Band]:
    """The bands of the rows that give these outputs of `parameter`. Empty if no gradient came this way."""
    blocks = (fisher.of_outputs(parameter, outputs[at : at + BAND]) for at in range(0, len(outputs), BAND))
    return [band_of(block) for block in blocks if block is not None]


def band_of(fisher: NDArray[np.float64]) -> Band:
    """From the sum of g gᵀ over the gradients g of its outputs."""
    diagonal = fisher.diagonal()
    order = np.argsort(-diagonal, kind="stable")
    damped = fisher + np.diag(_DAMPING * (diagonal + np.median(diagonal)) + 1e-6 * diagonal.mean() + 1e-60)
    upper = np.linalg.cholesky(damped[order[::-1, None], order[::-1]])[::-1, ::-1]
    feedback = np.zeros((BAND, BAND), np.float32)
    for start in range(0, len(order), _ROWS_IN_A_STEP):
        own = slice(start, min(start + _ROWS_IN_A_STEP, len(order)))
        feedback[own, :start] = np.linalg.solve(upper[own, own].T, upper[:start, own].T)
    return Band(np.append(order, np.arange(len(order), BAND)), feedback)


def encode_in_steps(values: Tensor, bands: Sequence[Band], encode: Callable[[Tensor, Tensor], Encoded]) -> Encoded:
    """Encode one matrix. `encode` is given one step of every band: the source's rows, and those to aim at."""
    _, rows, length = values.shape
    order = torch.from_numpy(np.concatenate([at * BAND + it.order for at, it in enumerate(bands)])).to(values.device)
    feedback = torch.from_numpy(np.stack([band.feedback for band in bands])).to(values.device)
    ordered = torch.nn.functional.pad(values[0], (0, 0, 0, -rows % BAND))[order].view(-1, BAND, length)
    errors, steps = torch.empty_like(ordered), []
    for start in range(0, BAND, _ROWS_IN_A_STEP):
        step = slice(start, start + _ROWS_IN_A_STEP)
        own = ordered[:, step]
        moved = own + feedback[:, step, :start] @ errors[:, :start] if start else own
        encoded = encode(own.reshape(1, -1, length), moved.reshape(1, -1, length))
        steps.append(encoded.blocks.reshape(len(bands), _ROWS_IN_A_STEP, -1))
        errors[:, step] = own - encoded.values.reshape(own.shape)
    back = order.argsort()[:rows]
    return Encoded(*(each.flatten(0, 1)[back][None] for each in (torch.cat(steps, 1), ordered - errors)))
