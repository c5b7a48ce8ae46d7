"""Pick the FP4 weights that lose least by 4-bit activations, for the matmul work that they speed up."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from itertools import accumulate

import torch

from ..measuring.fisher import Fisher
from ..running.activation_rounding import Matmul

DEFAULT_SHARE = 0.8
_TRIES = 3  # to come near a bound on the divergence; more follow only while none has kept it
_AIM = 0.95  # of that bound


def harms_of(fisher: Fisher, matmuls: Mapping[str, Matmul]) -> dict[str, float]:
    """For each weight, an estimate of the KL divergence that 4-bit inputs add to 8-bit ones, over all its experts."""
    rows: Counter[str] = Counter()  # transformers may multiply by several weights at once
    for it in matmuls.values():
        rows[it.site.parameter] += it.site.source.matrix_rows
    return {
        name: _harm(fisher, it) * it.site.source.matrix_rows / rows[it.site.parameter] for name, it in matmuls.items()
    }


def _harm(fisher: Fisher, matmul: Matmul) -> float:
    """The errors are taken as independent, which needs far fewer tokens than their products with the gradient would."""
    site, total = matmul.site, 0.0
    for key in ((parameter, expert) for parameter in site.parameters for expert in range(site.source.matrices)):
        if sample := fisher.sampled_inputs(key):
            inputs, gradients = (torch.tensor(each[:, site.columns]) for each in sample)
            with_4, with_8 = ((it.rounded(inputs, key[1]) - inputs).square() for it in (matmul, matmul.with_8_bits))
            total += float((gradients.square() * (with_4 - with_8)).sum())
    return max(total, 0)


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


def within_divergence(
    harms: Mapping[str, float], work: Mapping[str, float], most: float, measured: Callable[[Collection[str]], float]
) -> set[str]:
    """The first of those whose `measured` divergence is within `most`. The harms only say how many to try next."""
    order = least_harmed_first(harms, work)
    estimates = list(accumulate(harms[name] for name in order))
    kept, too_many, factor, tries = 0, len(order) + 1, 1.0, 0
    while most and (tries < _TRIES or not kept):
        count = min(bisect_right(estimates, _AIM * most / factor), too_many - 1)
        if count <= kept:
            break
        divergence, tries = measured(order[:count]), tries + 1
        kept, too_many = (count, too_many) if divergence <= most else (kept, count)
        factor = max(divergence, 1e-30) / max(estimates[count - 1], 1e-30)
    return set(order[:kept])
