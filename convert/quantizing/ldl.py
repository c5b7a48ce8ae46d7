"""The block LDL decomposition of Hessians, by which a span of columns takes over the errors of the spans before it.

All is in stacks, with one matrix for each expert, and stays on the device.
"""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from gguf_tools.codecs.gptq import Factor, factorize, group_width
from gguf_tools.container.types import GgmlType

from ..running.devices import Device
from .on_device import rounding

_SPAN = 256  # the longest block of any type


@dataclass(frozen=True)
class Span:
    """Neighbouring columns, which are rounded together."""

    feedback: Tensor  # [matrix, i, j]: how much its j-th column takes of the error of the i-th column after it
    hessians: Tensor  # the cost of those of its errors that no other span can make up for
    device: Device
    _on_host: dict[int, list[Factor]] = field(default_factory=dict)

    def host_factors(self, kind: GgmlType) -> list[Factor]:
        """What its columns need to make up for each other in our kernels."""
        width = group_width(kind)
        if width not in self._on_host:
            self._on_host[width] = [factorize(hessian, width) for hessian in self.hessians.cpu().numpy()]
        return self._on_host[width]

    @cached_property
    def device_factors(self) -> rounding.StackedFactors:
        """The same, for rounding in torch."""
        return rounding.factorize(self.hessians, self.device)


@dataclass(frozen=True)
class BlockLdl:
    """It serves every type. A short last span is filled up with columns that are independent of all others."""

    spans: list[Span]  # those that matter most come last, and are rounded first
    order: Tensor  # [matrix, span]: where each is among the weight's columns
    diagonal: Tensor  # [matrix, column]


def block_ldl(hessians: Tensor, device: Device) -> BlockLdl:
    """Decompose damped Hessians, by a right-looking Cholesky factorization in strips."""
    count, length, _ = hessians.shape
    size, diagonal = min(_SPAN, length), hessians.diagonal(dim1=1, dim2=2).clone()
    order = torch.stack([each.mean(1) for each in torch.split(diagonal, size, 1)], 1).argsort(dim=1, stable=True)
    if padding := -length % size:
        hessians = torch.nn.functional.pad(hessians, (0, padding, 0, padding))
        hessians.diagonal(dim1=1, dim2=2)[:, length:] = diagonal[:, padding - size :].mean(1, keepdim=True)
    blocks = hessians.reshape(count, order.shape[1], size, -1, size)
    matrices = torch.arange(count, device=order.device)[:, None]
    strips = [blocks[matrices, order[:, at:], :, order[:, at, None]].flatten(1, 2) for at in range(order.shape[1])]
    del hessians, blocks  # 1.4 GB for 18,432 columns

    spans = []
    while strips:
        own, below = strips.pop(0).tensor_split([size], 1)
        root = device.cholesky(own)
        lower = torch.linalg.solve_triangular(root.mT, below, upper=True, left=False)
        for at, strip in enumerate(strips):
            strip.baddbmm_(lower[:, at * size :], lower[:, at * size : (at + 1) * size].mT, alpha=-1)
        spans.append(Span(torch.linalg.solve_triangular(root, lower, upper=False, left=False), root @ root.mT, device))
    return BlockLdl(spans, order, diagonal)
