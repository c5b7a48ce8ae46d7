"""Simulate the 4-bit activations of Blackwell GPUs against the 8-bit ones of all else, for a file's FP4 weights."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from gguf_tools.common.errors import Error
from gguf_tools.container.parts import GgufModel, whole_path
from gguf_tools.container.types import MXFP4, GgmlType
from gguf_tools.storage.outputs import write_text
from gguf_tools.tensors.operations import take

from ..calibrating.moments import Key
from ..calibrating.sensitivity import Sensitivity
from ..reports import ActivationHarm, ActivationStudy
from ..running.sites import Site
from ..running.watching import Watcher
from .reference import Reference
from .simulation import divergence_under

_SAMPLED_ROWS = 64


def rounded(inputs: torch.Tensor, kind: GgmlType | None) -> torch.Tensor:
    """To an FP4 type, with one global scale for each token; or for None to 8 bits, in blocks of 32."""
    groups = torch.unflatten(inputs, -1, (-1, 32 if kind in (None, MXFP4) else 16))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-20)
    if kind is None:
        return ((groups * (127 / peaks)).round() * (peaks / 127)).flatten(-2)
    if kind == MXFP4:
        scales = (peaks.log2().round() - 2).exp2()
    else:
        whole = peaks.amax(-2, keepdim=True) / (6 * 448)
        scales = _minifloat(peaks / 6 / whole, 3, 2.0**-6, 448).clamp(min=2.0**-9) * whole
    return (_minifloat(groups / scales, 1, 1.0, 6) * scales).flatten(-2)


def _minifloat(values: torch.Tensor, mantissa_bits: int, smallest_normal: float, largest: float) -> torch.Tensor:
    step = (values.abs().clamp(min=smallest_normal).log2().floor() - mantissa_bits).exp2()
    return ((values / step).round() * step).clamp(-largest, largest)


class _Rounding(Watcher):
    def __init__(self, kinds: Mapping[str, GgmlType | None]) -> None:
        self.kinds = kinds

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        return rounded(inputs, self.kinds[name]) if name in self.kinds else inputs


class _Harm(Sensitivity):
    """Gathers, beside the gradients, how much more the 4-bit rounding moves each output than the 8-bit one."""

    def __init__(self, dtype: torch.dtype, sites: Mapping[str, Site], kinds: Mapping[str, GgmlType]) -> None:
        super().__init__(dtype)
        self.moved: dict[Key, float] = defaultdict(float)
        self._sites, self._kinds = {site.parameter: site for site in sites.values()}, kinds

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        if (site := self._sites.get(name)) and inputs.numel():
            rows = np.unique(np.linspace(0, site.source.matrix_rows - 1, _SAMPLED_ROWS).astype(np.intp))
            weight = torch.from_numpy(take(site.source, -2, rows).floats(expert * len(rows), (expert + 1) * len(rows)))
            plain = inputs.detach().flatten(0, -2)[:, site.columns]
            four, eight = (
                ((rounded(plain, it) - plain) @ weight.to(plain.device).T).square().mean(1).sum()
                for it in (self._kinds[name], None)
            )
            self.moved[name, expert] += float(four - eight)
        return super().before(name, expert, inputs)

    def of(self, site: Site) -> float:
        keys = [
            (site.parameter, expert) for expert in range(site.source.matrices) if self.counts[site.parameter, expert]
        ]
        return sum(self.divergence(key, self.moved[key] / self.counts[key]) for key in keys)


def study(model: GgufModel, reference: Reference) -> ActivationStudy | None:
    """None if the file has no FP4 matmul."""
    prepared = reference.prepared
    if prepared is None:
        raise Error("--activations runs the source's layers, so SOURCE must be a checkpoint, not a GGUF file.")
    sites = {
        name: it for name, it in prepared.sites.items() if name in model.tensors and model.tensors[name].type.is_fp4
    }
    if not sites:
        return None
    kinds = {site.parameter: model.tensors[name].type for name, site in sites.items()}
    found = _Harm(prepared.runner.device.sum_dtype, sites, kinds)
    found.measure(prepared)
    harms = {name: found.of(site) for name, site in sites.items()}
    sizes = {name: site.source.rows * site.source.row_length for name, site in sites.items()}
    # The speed gained goes with a weight's size, so those are barred that do more harm than their size earns.
    usual = sum(harms.values()) / sum(sizes.values())
    ranked = sorted(harms, key=harms.__getitem__, reverse=True)
    tensors = [
        ActivationHarm(name=name, kld=harms[name], prec_a4=harms[name] <= usual * sizes[name]) for name in ranked
    ]
    tags_file = whole_path(Path(model.paths[0])).with_suffix(".prec-a4.txt")
    write_text(tags_file, "".join(f"{it.name}={str(it.prec_a4).lower()}\n" for it in tensors))
    barred = {sites[it.name].parameter: None for it in tensors if not it.prec_a4}
    return ActivationStudy(
        w4a8_kld=divergence_under(_Rounding(dict.fromkeys(kinds)), reference),
        w4a4_kld=divergence_under(_Rounding(kinds), reference),
        suggested_kld=divergence_under(_Rounding({**kinds, **barred}), reference),
        tags_file=str(tags_file),
        tensors=tensors,
    )
