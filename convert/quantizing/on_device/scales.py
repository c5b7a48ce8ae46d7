"""Search for the scales of blocks, as the kernels `signed.py` and `affine.py` do, with all trials at once.

Values and their importance are [..., sub-block, element]. Trials take a new first axis.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gguf_tools.codecs.minifloats import E4M3

from .levels import Levels, constants

E4M3_SCALES = Levels(tuple(E4M3[:0x7F].tolist()))
_NEGLIGIBLE = 1e-30
_F16_SMALLEST_NORMAL, _F16_SMALLEST = 2.0**-14, 2.0**-24
# How far, in steps between levels, a trial sends the value of largest size past the lowest level or the highest.
_PAST_THE_LOWEST, _PAST_THE_HIGHEST = np.linspace(-2, 1, 17), np.linspace(-1, 0.5, 7)
# How far a trial places a sub-block's lowest value from code 0, and its highest from the top code.
_FIRSTS, _LASTS = zip(*itertools.product((-0.7, -0.35, 0, 0.35, 0.7), repeat=2), strict=True)
_NVFP4_REACH = 6.3  # how far past the largest level, 6, a value may be sent


class Scales(NamedTuple):
    """A weight is d * scale * level - dmin * minimum. A block has one d and dmin, and a sub-block the others."""

    d: Tensor
    scales: Tensor
    dmin: Tensor
    minimums: Tensor

    @classmethod
    def of(cls, d: Tensor, scales: Tensor | None = None) -> "Scales":
        """With no minimum."""
        return cls(d, torch.ones_like(d) if scales is None else scales, torch.zeros_like(d), torch.zeros_like(d))


def reciprocal(x: Tensor) -> Tensor:
    """1 / x, or 0."""
    return torch.where(x.abs() > _NEGLIGIBLE, 1 / x, 0)


def signed(x: Tensor, importance: Tensor, levels: Levels, *, most: int = 0) -> Scales:
    """With `most`, each sub-block has a whole scale from -`most` to `most` - 1."""
    low, high = x.aminmax(dim=-1, keepdim=True)
    lowest, second, *_, highest = levels.values
    reaches = *(lowest - (second - lowest) * _PAST_THE_LOWEST), *(highest + (second - lowest) * _PAST_THE_HIGHEST)
    found = levels.nearest(x * (_trials(reaches, x) * reciprocal(torch.where(high > -low, high, low))))
    steps = _sum(importance * x * found) * reciprocal(_sum(importance * found * found))
    (step,) = _best(_sum(importance * (x - steps * found).square_()), steps)
    if not most:
        return Scales.of(_f16(step))
    low, high = step.aminmax(dim=-2, keepdim=True)
    spread = max(most // 16, 2)  # fine scales are tried further from the fitted one
    d = _f16(torch.where(high > -low, high, low) / (spread - 2 - most))
    tried = ((step * reciprocal(d)).floor() + _trials(tuple(range(1 - spread, 1 + spread)), x)).clamp(-most, most - 1)
    (scales,) = _best(_errors(x, importance, levels, d * tried), tried)
    units = levels.nearest(x * reciprocal(d * scales)) * scales
    pull, squares = (_sum(importance * units * each).sum(-2, keepdim=True) for each in (x - d * units, units))
    return Scales.of(_f16(d + pull * reciprocal(squares)), scales)


def affine(x: Tensor, importance: Tensor, levels: Levels, *, most: int = 0) -> Scales:
    """With `most`, each sub-block has a whole scale and minimum from 0 to that, so its base is not above zero."""
    low, high = x.aminmax(dim=-1, keepdim=True)
    low = low.clamp(max=0) if most else low
    first, last = _trials(_FIRSTS, x), levels.values[-1] + _trials(_LASTS, x)
    codes = levels.nearest(torch.addcmul(first, x - low, (last - first) * reciprocal(high - low)))
    steps, bases = _line(x, importance, codes, is_base_negative=bool(most))
    step, base = _best(_sum(importance * (x - bases - steps * codes).square_()), steps, bases)
    codes = levels.nearest((x - base) * reciprocal(step))
    step, base = _line(x, importance, codes, is_base_negative=bool(most))
    if not most:
        return Scales(_f16(step), torch.ones_like(step), _f16(-base), torch.ones_like(step))

    d, dmin = (_f16(each.amax(-2, keepdim=True) / most) for each in (step, -base))
    tried = ((step * reciprocal(d)).floor() + _trials((0, 1) * 4, x)).clamp(0, most)
    # A rounded scale tilts the line; turning it about its mean keeps the fit.
    depth = (d * tried - step) * _sum(importance * codes) / _sum(importance) - base
    offsets = ((depth * reciprocal(dmin)).floor() + _trials((-1, -1, 0, 0, 1, 1, 2, 2), x)).clamp(0, most)
    scales, minimums = _best(_errors(x + dmin * offsets, importance, levels, d * tried), tried, offsets)
    return _refitted(x, importance, levels, Scales(d, scales, dmin, minimums))


def nvfp4(x: Tensor, importance: Tensor, levels: Levels) -> Scales:
    """Go up through the E4M3 scales, from one that clips the largest value a little."""
    table, least = constants(E4M3_SCALES.values, x.device), x.abs().amax(-1, keepdim=True) / _NVFP4_REACH
    first = (torch.bucketize(least, table, right=True) - 1).clamp(min=1)
    tried = table[(first + _trials(tuple(range(8)), x).long()).clamp(max=len(table) - 1)]
    (scales,) = _best(_errors(x, importance, levels, tried), tried)
    return Scales.of(torch.ones_like(scales), torch.where(least > E4M3_SCALES.values[-1], torch.inf, scales))


def mxfp4(x: Tensor, importance: Tensor, levels: Levels) -> Scales:
    """The usual scale sends the largest size to between 4 and 8. Twice and half of it are tried too."""
    peaks = x.abs().amax(-1, keepdim=True).clamp(min=2.0**-90)
    tried = (peaks.view(torch.int32) & 0x7F800000).view(torch.float32) * _trials((0.25, 0.5, 0.125), x)
    return Scales.of(*_best(_errors(x, importance, levels, tried), tried))


def _line(x: Tensor, importance: Tensor, codes: Tensor, *, is_base_negative: bool) -> tuple[Tensor, Tensor]:
    """The step and the base of the least-squares line."""
    shares = importance / _sum(importance)
    mean_code, mean = _sum(shares * codes), _sum(shares * x)
    weighted = shares * (codes - mean_code)
    spread = _sum(weighted * (codes - mean_code))
    step = torch.where(spread > 1e-9, _sum(weighted * (x - mean)) / spread, 0).clamp(min=0)
    base = mean - step * mean_code
    if not is_base_negative:
        return step, base
    through_zero = (step * spread + mean * mean_code) * reciprocal(spread + mean_code * mean_code)
    return torch.where(base > 0, through_zero.clamp(min=0), step), base.clamp(max=0)


def _refitted(x: Tensor, importance: Tensor, levels: Levels, found: Scales) -> Scales:
    """Fit d and dmin again to the rounded scales, so that their rounding spares the weights that matter most."""
    d, scales, dmin, minimums = found
    units = levels.nearest((x + dmin * minimums) * reciprocal(d * scales)) * scales
    misses = x + dmin * minimums - d * units

    def total(first: Tensor, second: Tensor) -> Tensor:
        return (importance * first * second).sum((-2, -1), keepdim=True)

    per_squares, cross, pull = reciprocal(total(units, units)), total(units, minimums), total(units, misses)
    freedom = 1.0001 * total(minimums, minimums) - cross * cross * per_squares  # keeps dmin still if d can do the same
    new_dmin = _f16((dmin + (cross * pull * per_squares - total(misses, minimums)) * reciprocal(freedom)).clamp(min=0))
    return Scales(_f16(d + (pull + cross * (new_dmin - dmin)) * per_squares), scales, new_dmin, minimums)


def _trials(values: tuple[float, ...], like: Tensor) -> Tensor:
    return constants(values, like.device).view(-1, *[1] * like.ndim)


def _sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _errors(x: Tensor, importance: Tensor, levels: Levels, steps: Tensor) -> Tensor:
    return _sum(importance * (x - steps * levels.nearest(x * reciprocal(steps))).square_())


def _best(errors: Tensor, *tried: Tensor) -> list[Tensor]:
    best = errors.argmin(0, keepdim=True)
    return [each.gather(0, best)[0] for each in tried]


def _f16(x: Tensor) -> Tensor:
    """The nearest F16, or infinity; but away from zero among the subnormals, whose steps would clip too much."""
    subnormal = (x.abs() / _F16_SMALLEST).ceil() * _F16_SMALLEST * x.sign()
    return torch.where(x.abs() < _F16_SMALLEST_NORMAL, subnormal, x.half().float())
