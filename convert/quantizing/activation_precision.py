"""Pick the FP4 weights that lose least by 4-bit activations, for the matmul work that they speed up."""

from collections.abc import Mapping

import numpy as np
import torch

from ..measuring.fisher import Fisher
from ..running.activation_rounding import Matmul

DEFAULT_SHARE = 0.8


def harms_of(fisher: Fisher, matmuls: Mapping[str, Matmul]) -> dict[str, float]:
    """For each weight, an estimate of the KL divergence that 4-bit inputs add to 8-bit ones, over all its experts."""
    return {name: max(_divergence(fisher, it) - _divergence(fisher, it.with_8_bits), 0) for name, it in matmuls.items()}


def _divergence(fisher: Fisher, matmul: Matmul) -> float:
    site, total = matmul.site, 0.0
    for expert in range(site.source.matrices):
        if sample := fisher.sampled_inputs((site.parameter, expert)):
            inputs, gradients = (each[:, site.columns] for each in sample)
            errors = matmul.rounded(torch.tensor(inputs), expert).numpy() - inputs
            total += float(np.square(gradients * errors).sum())
    return total


def least_harmed_first(harms: Mapping[str, float], work: Mapping[str, float]) -> list[str]:
    """The weights that take part in the `work`, by their harm for each multiplication."""
    return sorted((name for name in harms if work.get(name)), key=lambda name: harms[name] / work[name])


def within_share(harms: Mapping[str, float], work: Mapping[str, float], share: float) -> set[str]:
    """The first of those, up to this share of all the `work`."""
    spare, chosen = share * sum(work.values()), set()
    for name in least_harmed_first(harms, work):
        if work[name] <= spare:
            spare -= work[name]
            chosen.add(name)
    return chosen
