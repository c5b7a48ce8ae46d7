"""Simulate the 4-bit activations of Blackwell GPUs against the 8-bit ones of all else, for a file's FP4 weights."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from gguf_tools.common.errors import Error
from gguf_tools.common.steps import log_step
from gguf_tools.container.parts import GgufModel, whole_path
from gguf_tools.container.types import MXFP4, GgmlType
from gguf_tools.runtimes.transform_record import TransformRecord, read_record
from gguf_tools.storage.outputs import write_text_beside
from gguf_tools.storage.scratch import Scratch
from gguf_tools.tensors.input_transform import InputTransform
from gguf_tools.tensors.operations import take

from ..measuring.fisher import Fisher, require_gradients
from ..measuring.hessians import Key
from ..measuring.prepared import Prepared
from ..reports import ActivationHarm, ActivationStudy
from ..running.hadamard import rotated_blocks
from ..running.hooks import ForwardHook
from ..running.sites import Site
from .reference import SourceReference
from .simulation import divergence_under

_SAMPLED_ROWS = 64
_E2M1_MAX, _E4M3_MAX = 6, 448


def rounded(inputs: torch.Tensor, kind: GgmlType | None) -> torch.Tensor:
    """Activations as a matmul sees them: rounded to an FP4 type, or for None to 8 bits in blocks of 32."""
    block = 32 if kind in (None, MXFP4) else 16
    groups = torch.unflatten(inputs, -1, (-1, block))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-20)
    if kind is None:
        codes = (groups * (127 / peaks)).round()
        return (codes * (peaks / 127)).flatten(-2)
    scales = _mxfp4_scales(peaks) if kind == MXFP4 else _nvfp4_scales(peaks)
    codes = _minifloat(groups / scales, mantissa_bits=1, smallest_normal=1.0, largest=_E2M1_MAX)
    return (codes * scales).flatten(-2)


def _mxfp4_scales(peaks: torch.Tensor) -> torch.Tensor:
    """The power of two that brings each block's peak nearest to 4."""
    return (peaks.log2().round() - 2).exp2()


def _nvfp4_scales(peaks: torch.Tensor) -> torch.Tensor:
    """An E4M3 scale for each block, times one global scale for each token."""
    global_scales = peaks.amax(-2, keepdim=True) / (_E2M1_MAX * _E4M3_MAX)
    ideal = peaks / _E2M1_MAX / global_scales
    block_scales = _minifloat(ideal, mantissa_bits=3, smallest_normal=2.0**-6, largest=_E4M3_MAX)
    return block_scales.clamp(min=2.0**-9) * global_scales


def _minifloat(values: torch.Tensor, *, mantissa_bits: int, smallest_normal: float, largest: float) -> torch.Tensor:
    step = (values.abs().clamp(min=smallest_normal).log2().floor() - mantissa_bits).exp2()
    return ((values / step).round() * step).clamp(-largest, largest)


@dataclass(frozen=True)
class _Matmul:
    """How llama.cpp rounds the input of one weight: after the file's transform, which the source does not have."""

    site: Site
    kind: GgmlType | None
    transform: InputTransform | None

    @property
    def with_8_bits(self) -> "_Matmul":
        return replace(self, kind=None)

    def rounded(self, inputs: torch.Tensor, expert: int) -> torch.Tensor:
        """What that rounding makes of the source's inputs. They are in the order of the weight's columns."""
        if self.transform is None:
            return rounded(inputs, self.kind)
        size, scales = self.transform.block_size, torch.tensor(self.transform.scales_of(expert), device=inputs.device)
        return rotated_blocks(rounded(rotated_blocks(inputs / scales, size), self.kind), size) * scales


class _Rounding(ForwardHook):
    """Rounds the inputs of these matmuls."""

    def __init__(self, matmuls: Iterable[_Matmul]) -> None:
        self._matmuls = {matmul.site.parameter: matmul for matmul in matmuls}

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        if (matmul := self._matmuls.get(name)) is None:
            return inputs
        result, columns = inputs.clone(), matmul.site.columns
        result[..., columns] = matmul.rounded(inputs[..., columns], expert)
        return result


class _Harm(Fisher):
    """Sums the squared gradients, how much more 4-bit rounding moves the outputs than 8-bit, and the tokens."""

    def __init__(self, prepared: Prepared, scratch: Scratch, matmuls: Iterable[_Matmul]) -> None:
        super().__init__(prepared, scratch)
        self._sums_by_key: dict[Key, NDArray[np.float64]] = defaultdict(lambda: np.zeros(3))
        self._matmuls = {matmul.site.parameter: matmul for matmul in matmuls}

    def add_matmul(self, name: str, expert: int, inputs: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        matmul = self._matmuls.get(name)
        if matmul and inputs.numel():
            exact = inputs.detach().flatten(0, -2)[:, matmul.site.columns]
            weight = _sampled_rows(matmul.site, expert).to(exact.device)
            with_4_bits = _squared_output_error(matmul.rounded(exact, expert) - exact, weight)
            with_8_bits = _squared_output_error(matmul.with_8_bits.rounded(exact, expert) - exact, weight)
            self._sums_by_key[name, expert] += (
                float(gradient.square().sum()),
                float(with_4_bits - with_8_bits),
                len(exact),
            )
        return gradient

    def of(self, site: Site) -> float:
        """The KL divergence that 4-bit activations add in this weight, over all its experts."""
        sums = [self._sums_by_key[site.parameter, expert] for expert in range(site.source.matrices)]
        return float(sum(squares * moved / count for squares, moved, count in sums if count)) / (2 * self.tokens)


def _sampled_rows(site: Site, expert: int) -> torch.Tensor:
    rows = np.unique(np.linspace(0, site.source.matrix_rows - 1, _SAMPLED_ROWS).astype(np.intp))
    sample = take(site.source, -2, rows)
    return torch.from_numpy(sample.floats(expert * len(rows), (expert + 1) * len(rows)))


def _squared_output_error(input_errors: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The mean over outputs, summed over tokens."""
    return (input_errors @ weight.T).square().mean(1).sum()


def study(model: GgufModel, reference: SourceReference) -> ActivationStudy | None:
    """Rank a file's FP4 weights by the harm of 4-bit activations, and write suggested tags beside the file.

    Gives None if the file has no FP4 matmul. Raises `Error` if the source is not a checkpoint.
    """
    prepared = reference.prepared
    if prepared is None:
        raise Error("--activations runs the source's layers, so SOURCE must be a checkpoint, not a GGUF file.")
    fp4_types = {name: tensor.type for name, tensor in model.tensors.items() if tensor.type.is_fp4}
    sites = {name: site for name, site in prepared.sites.items() if name in fp4_types and site.is_multiplied}
    if not sites:
        return None

    require_gradients(prepared)
    log_step("Simulating 4-bit activations in %d weights", len(sites))
    record = _record_of(model, sites)
    matmuls = {
        name: _Matmul(site, fp4_types[name], record.input_transform(name, site.source.row_length))
        for name, site in sites.items()
    }
    with Scratch(reference.outputs[0].parent) as scratch:
        harm = _Harm(prepared, scratch, matmuls.values())
        harm.measure()
    tensors = _suggested_tags(harm, sites)
    tags = "".join(f"{tensor.name}={str(tensor.prec_a4).lower()}\n" for tensor in tensors)
    tags_file = write_text_beside(whole_path(Path(model.paths[0])).with_suffix(".prec-a4.txt"), tags)

    w4a8 = [matmuls[tensor.name].with_8_bits for tensor in tensors if not tensor.prec_a4]
    return ActivationStudy(
        w4a8_kld=divergence_under(_Rounding(it.with_8_bits for it in matmuls.values()), reference),
        w4a4_kld=divergence_under(_Rounding(matmuls.values()), reference),
        suggested_kld=divergence_under(_Rounding([*matmuls.values(), *w4a8]), reference),
        tags_file=str(tags_file),
        tensors=tensors,
    )


def _record_of(model: GgufModel, sites: Mapping[str, Site]) -> TransformRecord:
    """The file's transform. One that is malformed or for another model is left out, since the file fails for that."""
    with contextlib.suppress(Error):
        record = read_record(model.metadata)
        if record and not record.misfits({name: site.source.shape for name, site in sites.items()}):
            return record
    return TransformRecord()


def _suggested_tags(harm: _Harm, sites: Mapping[str, Site]) -> list[ActivationHarm]:
    """The speed gained goes with a weight's size, so those get W4A8 that do more harm than their size earns."""
    harms = {name: harm.of(site) for name, site in sites.items()}
    sizes = {name: site.source.rows * site.source.row_length for name, site in sites.items()}
    harm_per_weight = sum(harms.values()) / sum(sizes.values())
    return [
        ActivationHarm(name=name, kld=harms[name], prec_a4=harms[name] <= harm_per_weight * sizes[name])
        for name in sorted(harms, key=harms.__getitem__, reverse=True)
    ]
