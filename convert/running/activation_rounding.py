"""Round a matmul's inputs as llama.cpp's CUDA kernels do for an FP4 weight (`ggml-cuda/quantize.cu`).

The scales are found anew for each token, so a weight's `.input_scale` takes no part.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from gguf_tools.codecs.minifloats import E4M3
from gguf_tools.container.types import MXFP4, GgmlType
from gguf_tools.tensors.input_transform import InputTransform

from .hadamard import rotated_blocks
from .hooks import ForwardHook
from .sites import Site

E2M1_MAX, E4M3_MAX = 6, 448
_E4M3_SIZES = torch.tensor(E4M3[:0x7F])  # by their codes
_NEIGHBOURS = (0, -1, 1, -2, 2)  # of the nearest E4M3 scale, in the order in which they are tried
_EXPONENT_BITS = 0x7F800000
_CACHED_VALUES = 1 << 17


def rounded(inputs: torch.Tensor, kind: GgmlType | None) -> torch.Tensor:
    """Activations as a matmul sees them: rounded to an FP4 type, or for None to 8 bits."""
    rounding = _to_8_bits if kind is None else _to_mxfp4 if kind == MXFP4 else _to_nvfp4
    rows = inputs.reshape(-1, inputs.shape[-1])
    step = max(_CACHED_VALUES // rows.shape[1] if rows.is_cpu else len(rows), 1)
    return torch.cat([rounding(some) for some in torch.split(rows, step)]).reshape(inputs.shape)


def _to_8_bits(rows: torch.Tensor) -> torch.Tensor:
    """One scale for 32 values. Ties go away from zero."""
    blocks = rows.reshape(-1, 32)
    sizes = blocks.abs()
    gains = 127 / sizes.amax(1, keepdim=True).clamp_(min=1e-30)
    return sizes.mul_(gains).add_(0.5).floor_().div_(gains).copysign_(blocks).reshape(rows.shape)


def _to_mxfp4(rows: torch.Tensor) -> torch.Tensor:
    """The scale is the power of two that brings the peak of 32 values nearest to 4, by their ratio."""
    blocks = rows.reshape(-1, 32)
    sizes = blocks.abs()
    scales = (sizes.amax(1, keepdim=True).log2().round() - 2).clamp_(min=-126).exp2()
    return _to_e2m1(sizes / scales).mul_(scales).copysign_(blocks).reshape(rows.shape)


def _to_nvfp4(rows: torch.Tensor) -> torch.Tensor:
    """A scale for each token, and for 16 values the one of five E4M3 scales that leaves the least squared error."""
    sizes = rows.abs()
    token_scales = sizes.amax(1, keepdim=True) / (E2M1_MAX * E4M3_MAX)
    groups = sizes.mul_(_reciprocal(token_scales)).reshape(-1, 16).T.contiguous()  # so that sums run across rows
    table, nearest = _E4M3_SIZES.to(rows.device), _e4m3_code(groups.amax(0) / E2M1_MAX)
    best, least = torch.zeros_like(groups[0]), torch.full_like(groups[0], torch.inf)
    for offset in _NEIGHBOURS:
        scales = table[(nearest + offset).clamp_(0, len(table) - 1)]
        errors = _to_e2m1(groups * _reciprocal(scales)).mul_(scales).sub_(groups).square_().sum(0)
        best, least = torch.where(errors < least, scales, best), torch.minimum(errors, least)
    found = _to_e2m1(groups * _reciprocal(best)).mul_(best).T.reshape(rows.shape)
    return found.mul_(token_scales).copysign(rows)


def _to_e2m1(sizes: torch.Tensor) -> torch.Tensor:
    """In place. Next to `large` a float32 steps as E2M1 does here, so adding it rounds, with ties to even."""
    large = sizes.clamp_(max=E2M1_MAX).clamp(min=1)
    large.view(torch.int32).bitwise_and_(_EXPONENT_BITS)
    return sizes.add_(large, alpha=2**22).sub_(large, alpha=2**22)


def _e4m3_code(sizes: torch.Tensor) -> torch.Tensor:
    """Ties go to even. Codes rise by 8 with each exponent, and the subnormal ones have the steps of the first."""
    exponents = (sizes.view(torch.int32) >> 23).sub_(127).clamp_(min=-6)
    return ((sizes * (3.0 - exponents).exp2()).round().int() + 8 * (exponents + 6)).clamp_(0, 0x7E)


def _reciprocal(scales: torch.Tensor) -> torch.Tensor:
    return torch.where(scales > 0, 1 / scales, 0)


@dataclass(frozen=True)
class Matmul:
    """How llama.cpp rounds the input of one weight: after its `transform`, which the model that is run lacks."""

    site: Site
    kind: GgmlType | None
    transform: InputTransform | None = None

    @property
    def with_8_bits(self) -> "Matmul":
        """The same as W4A8."""
        return replace(self, kind=None)

    def as_in_the_file(self, inputs: torch.Tensor, expert: int) -> torch.Tensor:
        """The inputs after the transform. They are in the order of the weight's columns."""
        if self.transform is None:
            return inputs
        return rotated_blocks(inputs / self._scales(expert, inputs.device), self.transform.block_size)

    def rounded(self, inputs: torch.Tensor, expert: int) -> torch.Tensor:
        """What the rounding makes of the inputs, with the transform undone again."""
        found = rounded(self.as_in_the_file(inputs, expert), self.kind)
        if self.transform is None:
            return found
        return rotated_blocks(found, self.transform.block_size) * self._scales(expert, inputs.device)

    def _scales(self, expert: int, place: torch.device) -> torch.Tensor:
        assert self.transform
        return torch.tensor(self.transform.scales_of(expert), device=place)


class ActivationRounding(ForwardHook):
    """Rounds the inputs of these matmuls. Where several are one matmul in transformers, 4 bits win."""

    def __init__(self, matmuls: Iterable[Matmul]) -> None:
        in_order = sorted(matmuls, key=lambda it: it.kind is not None)
        self._matmuls = {parameter: it for it in in_order for parameter in it.site.parameters}

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        """The rounded inputs."""
        if (matmul := self._matmuls.get(name)) is None or not inputs.numel():
            return inputs
        columns = matmul.site.columns
        if isinstance(columns, slice):
            return matmul.rounded(inputs, expert)
        result = inputs.clone()
        result[..., columns] = matmul.rounded(inputs[..., columns], expert)
        return result
