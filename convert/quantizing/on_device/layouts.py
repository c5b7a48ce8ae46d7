"""Each type's levels, search and bytes. A type that is not here, such as a grid type, is rounded on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gguf_tools.codecs.kernels.signed import IQ4_LEVELS
from gguf_tools.container import types

from . import scales
from .levels import Levels, constants

_IQ4 = Levels(tuple(IQ4_LEVELS.tolist()))
_E2M1 = Levels((-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6))


class Block(NamedTuple):
    """The fields of blocks, each along the last axis. A code is the number of its level."""

    d: Tensor
    scales: Tensor
    dmin: Tensor
    minimums: Tensor
    codes: Tensor


@dataclass(frozen=True)
class Layout:
    """How a type is encoded. `fields` gives a block's bytes in order, as whole numbers of any dtype."""

    sub_block: int
    levels: Levels
    search: Callable[[Tensor, Tensor, Levels], scales.Scales]
    fields: Callable[[Block], list[Tensor]]


def _f16(value: Tensor) -> Tensor:
    return value.half().contiguous().view(torch.uint8)


def _bits(numbers: Tensor, count: int, run: int, first: int = 0) -> Tensor:
    """`count` bits of each number, from bit `first` up. Runs of `run` numbers share bytes, lowest bits first."""
    fields = (numbers.int() >> first) & ((1 << count) - 1)
    shifts = constants(tuple(range(0, 8, count)), numbers.device).int()
    return (torch.unflatten(fields, -1, (-1, len(shifts), run)) << shifts[:, None]).sum(-2).flatten(-2)


def _with_six_bit_scales(b: Block) -> list[Tensor]:
    """The start of Q4_K and Q5_K. The last four scales and minimums are a nibble, and two bits atop the first four."""
    (low, high), (low_min, high_min) = b.scales.int().chunk(2, -1), b.minimums.int().chunk(2, -1)
    scales = low | high >> 4 << 6, low_min | high_min >> 4 << 6, high & 15 | (high_min & 15) << 4
    return [_f16(b.d), _f16(b.dmin), *scales]


def _fp4(codes: Tensor, run: int) -> Tensor:
    """A sign, and a size."""
    return _bits(torch.where(codes < 7, 15 - codes, codes - 7), 4, run)


def _signed(bits: int, sub_block: int, most: int, fields: Callable[[Block], list[Tensor]]) -> Layout:
    half = 1 << (bits - 1)
    return Layout(sub_block, Levels.from_to(-half, half - 1), partial(scales.signed, most=most), fields)


def _affine(bits: int, sub_block: int, most: int, fields: Callable[[Block], list[Tensor]]) -> Layout:
    return Layout(sub_block, Levels.from_to(0, (1 << bits) - 1), partial(scales.affine, most=most), fields)


def _q2_k(b: Block) -> list[Tensor]:
    return [b.scales + 16 * b.minimums, _bits(b.codes, 2, 32), _f16(b.d), _f16(b.dmin)]


def _q3_k(b: Block) -> list[Tensor]:
    scales = _bits(b.scales + 32, 4, 8), _bits(b.scales + 32, 2, 4, first=4)
    return [_bits(b.codes, 1, 32, first=2), _bits(b.codes, 2, 32), *scales, _f16(b.d)]


def _q6_k(b: Block) -> list[Tensor]:
    return [_bits(b.codes, 4, 64), _bits(b.codes, 2, 32, first=4), b.scales, _f16(b.d)]


def _iq4_xs(b: Block) -> list[Tensor]:
    return [_f16(b.d), _bits(b.scales + 32, 2, 1, first=4), _bits(b.scales + 32, 4, 1), _bits(b.codes, 4, 16)]


LAYOUTS = {
    types.Q4_0: _signed(4, 32, 0, lambda b: [_f16(b.d), _bits(b.codes, 4, 16)]),
    types.Q5_0: _signed(5, 32, 0, lambda b: [_f16(b.d), _bits(b.codes, 1, 1, first=4), _bits(b.codes, 4, 16)]),
    types.Q4_1: _affine(4, 32, 0, lambda b: [_f16(b.d), _f16(-b.dmin), _bits(b.codes, 4, 16)]),
    types.Q5_1: _affine(5, 32, 0, lambda b: [_f16(b.d), _f16(-b.dmin), _bits(b.codes, 1, 1, 4), _bits(b.codes, 4, 16)]),
    types.Q8_0: Layout(32, Levels.from_to(-127, 127), scales.signed, lambda b: [_f16(b.d), b.codes - 127]),
    types.Q2_K: _affine(2, 16, 15, _q2_k),
    types.Q3_K: _signed(3, 16, 32, _q3_k),
    types.Q4_K: _affine(4, 32, 63, lambda b: [*_with_six_bit_scales(b), _bits(b.codes, 4, 32)]),
    types.Q5_K: _affine(
        5, 32, 63, lambda b: [*_with_six_bit_scales(b), _bits(b.codes, 1, 32, 4), _bits(b.codes, 4, 32)]
    ),
    types.Q6_K: _signed(6, 16, 128, _q6_k),
    types.IQ4_NL: Layout(32, _IQ4, scales.signed, lambda b: [_f16(b.d), _bits(b.codes, 4, 16)]),
    types.IQ4_XS: Layout(32, _IQ4, partial(scales.signed, most=32), _iq4_xs),
    types.NVFP4: Layout(16, _E2M1, scales.nvfp4, lambda b: [scales.E4M3_SCALES.places(b.scales), _fp4(b.codes, 8)]),
    types.MXFP4: Layout(32, _E2M1, scales.mxfp4, lambda b: [b.d.view(torch.int32) >> 23, _fp4(b.codes, 16)]),
}
