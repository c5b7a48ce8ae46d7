"""Round a span of columns, in all rows of a stack of matrices at once. `codecs.gptq` does the same on a CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from gguf_tools.container.types import GgmlType

from ...running.devices import Device
from .layouts import LAYOUTS, Block
from .levels import Levels
from .scales import reciprocal

# One column at a time, a GPU would wait for each launch. So a group is rounded together, again and again, each column
# taking over the latest errors of those before it: a Jacobi iteration, whose fixed point is GPTQ's result.
_COLUMNS_IN_A_GROUP, _SWEEPS = 32, 5


class StackedFactors(NamedTuple):
    """As `codecs.gptq.Factor`, for a stack. `upper` lacks its diagonal."""

    order: Tensor
    upper: Tensor
    importance: Tensor


def factorize(hessians: Tensor, device: Device) -> StackedFactors:
    """The factors of a stack of positive definite blocks."""
    order = hessians.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    backwards = order.flip(1)
    ordered = hessians.take_along_dim(backwards[:, :, None], 1).take_along_dim(backwards[:, None], 2)
    upper = device.cholesky(ordered).flip(1, 2)
    roots = upper.diagonal(dim1=1, dim2=2)
    importance = roots.square().gather(1, order.argsort(1))
    typical = importance.sort(1).values[:, importance.shape[1] // 2, None]
    return StackedFactors(order, (upper / roots[:, None]).triu(1), (importance / typical).clamp(1e-3, 1e6))


def encode_span(
    kind: GgmlType, values: Tensor, order: Tensor, upper: Tensor, importance: Tensor
) -> tuple[Tensor, Tensor]:
    """The blocks for [matrix, row, column], and what they decode to. That is not finite if a value does not fit."""
    layout, shape = LAYOUTS[kind], values.shape
    cut = (-1, kind.block // layout.sub_block, layout.sub_block)
    in_blocks = torch.unflatten(values, 2, cut)
    found = layout.search(in_blocks, torch.unflatten(importance[:, None], 2, cut), layout.levels)
    steps, depths = (
        each.expand_as(in_blocks).reshape(shape) for each in (found.d * found.scales, found.dmin * found.minimums)
    )
    order = order[:, None].expand(shape)
    levels = _round_columns((values + depths).gather(2, order), steps.gather(2, order), upper, layout.levels)
    levels = torch.empty_like(levels).scatter_(2, order, levels)
    codes = torch.unflatten(layout.levels.places(levels), 2, (-1, kind.block))
    block = Block._make([*(each.flatten(3) for each in found), codes])
    fields = [each.int() for each in layout.fields(block)]
    return (torch.cat(fields, 3) & 0xFF).to(torch.uint8).flatten(2), steps * levels - depths


def _round_columns(values: Tensor, steps: Tensor, upper: Tensor, levels: Levels) -> Tensor:
    """The level of each weight. The columns are in the order of rounding."""
    gains, errors, found = reciprocal(steps), torch.empty_like(values), []
    for start in range(0, values.shape[2], _COLUMNS_IN_A_GROUP):
        group = slice(start, start + _COLUMNS_IN_A_GROUP)
        own, own_steps, own_gains, among_them = (
            values[..., group],
            steps[..., group],
            gains[..., group],
            upper[:, group, group],
        )
        targets = torch.baddbmm(own, errors[..., :start], upper[:, :start, group]) if start else own
        rounded = levels.nearest(targets * own_gains)
        for _ in range(_SWEEPS - 1):
            missed = torch.addcmul(own, own_steps, rounded, value=-1)
            rounded = levels.nearest(torch.baddbmm(targets, missed, among_them).mul_(own_gains))
        errors[..., group] = torch.addcmul(own, own_steps, rounded, value=-1)
        found.append(rounded)
    return torch.cat(found, 2)
