"""How much of a prompt's matmul work each weight takes. Only prompts gain from 4-bit activations."""

import math
from collections.abc import Mapping

import numpy as np

from ..container.types import GgmlType
from ..container.values import Metadata
from ..tensors.names import layer_of
from .architectures import hyperparameter
from .matmuls import built_in
from .mtp import is_skipped_by_default


def work_of(metadata: Metadata, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, float]:
    """The multiplications for one token, of each matmul weight in the layers. `shapes` may have other tensors too.

    The head is left out, since a prompt needs it only for its last token.
    """
    profile, work = built_in()["llama.cpp"], {}
    for name, shape in shapes.items():
        layer = layer_of(name)
        if layer is not None and profile.takes(name, shape) and not is_skipped_by_default(metadata, name, shapes):
            is_routed = name.endswith("exps.weight") and len(shape) == 3
            matrices = _experts_used(metadata, layer, shape[0]) if is_routed else math.prod(shape[:-2])
            work[name] = float(matrices * shape[-2] * shape[-1])
    return work


def _experts_used(metadata: Metadata, layer: int, experts: int) -> int:
    """The key is one number, or one for each layer."""
    counts = np.ravel(hyperparameter(metadata, "expert_used_count"))
    return min(int(counts[layer % len(counts)]), experts) if counts.dtype.kind in "iu" and len(counts) else experts


def a4_share(work: Mapping[str, float], types: Mapping[str, GgmlType], tags: Mapping[str, bool]) -> float:
    """The share of the work that a Blackwell GPU does as W4A4."""
    with_4_bits = sum(each for name, each in work.items() if types[name].is_fp4 and tags.get(name, True))
    return with_4_bits / max(sum(work.values()), 1)
