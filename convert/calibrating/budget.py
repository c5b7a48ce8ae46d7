"""Pick each weight's type for the least divergence within a number of bytes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gguf_tools.codecs.coding import decode, encode, encoder_of
from gguf_tools.common.arrays import Floats
from gguf_tools.common.errors import Error
from gguf_tools.container import types
from gguf_tools.container.header import DEFAULT_ALIGNMENT, padded
from gguf_tools.container.types import GgmlType
from gguf_tools.planning.importance import column_weights
from gguf_tools.tensors.operations import take
from gguf_tools.tensors.sources import Source

from ..mapping.builder import Mapped, Role
from ..running.runner import HEAD
from ..running.sites import sites_of
from .prepared import Prepared
from .sensitivity import Sensitivity

_WIDE = (types.Q2_K, types.Q3_K, types.IQ4_XS, types.Q4_K, types.Q5_K, types.Q6_K, types.Q8_0)
_NARROW = (types.IQ4_NL, types.Q4_0, types.Q4_1, types.Q5_0, types.Q5_1, types.Q8_0)
_SAMPLED_WEIGHTS = 1 << 16


@dataclass(frozen=True)
class Option:
    type: GgmlType
    size: int
    divergence: float


def options_for(
    defaults: Mapping[str, GgmlType],
    tensors: Mapping[str, Mapped],
    prepared: Prepared,
    *,
    weighted: bool,
    feedback: bool,
) -> dict[str, list[Option]]:
    """For each weight that is free to change, the types that fit it, its default among them."""
    found = Sensitivity(prepared.runner.device.sum_dtype)
    found.measure(prepared)
    lookups = sites_of(tensors, prepared.runner.parameters, Role.EMBEDDING)
    options = {}
    for name, default in defaults.items():
        source, site = tensors[name].source, prepared.sites.get(name)
        ladder = _WIDE if source.row_length % 256 == 0 else _NARROW if source.row_length % 32 == 0 else ()
        kinds = [kind for kind in ladder if not feedback or encoder_of(kind).LEVELS is not None]  # feedback needs them
        if site is None and name not in lookups:  # nothing is known of it, so it is kept safe
            kinds = [kind for kind in kinds if kind == types.Q8_0]
        parameter = (
            site.parameter if site else HEAD if name == "token_embd.weight" and "output.weight" not in tensors else ""
        )
        costs = np.zeros(len(kinds))
        for expert, rows in enumerate(_sampled_rows(source)):
            # What a squared error in each column adds to the divergence.
            price = np.zeros(source.row_length)
            if count := found.counts[parameter, expert]:
                squares = found.sums[parameter, expert].cpu().numpy()[site.columns if site else slice(None)] / count
                price += found.divergence((parameter, expert), 1.0) * squares
            weights = column_weights(price.astype(np.float32)) if weighted and site else None
            if name in lookups:
                price += found.divergence((lookups[name].parameter, 0), 1 / source.row_length)
            costs += [((decode(kind, encode(kind, rows, weights)) - rows) ** 2).mean(0) @ price for kind in kinds]
        priced = zip([*kinds, default], [*costs.tolist(), 0.0], strict=True)
        count = math.prod(source.shape)
        options[name] = [Option(kind, padded(kind.bytes_for(count), DEFAULT_ALIGNMENT), cost) for kind, cost in priced]
    return options


def _sampled_rows(source: Source) -> list[Floats]:
    count = min(max(_SAMPLED_WEIGHTS // source.row_length // source.matrices, 2), source.matrix_rows)
    sample = take(source, -2, np.linspace(0, source.matrix_rows - 1, count).astype(np.intp))
    return [sample.floats(matrix * count, (matrix + 1) * count) for matrix in range(source.matrices)]


def allocate(options: Mapping[str, list[Option]], fixed: int, budget: int) -> dict[str, GgmlType]:
    """Start from the smallest types, and keep buying the step that saves the most divergence for each byte."""
    chosen = {name: min(each, key=lambda it: (it.size, it.divergence)) for name, each in options.items()}
    spare = budget - fixed - sum(option.size for option in chosen.values())
    if spare < 0:
        raise Error(
            f"The smallest file of this model takes {budget - spare} bytes, over the {budget} asked for. Allow more."
        )
    while True:
        steps = [
            ((now.divergence - option.divergence) / (option.size - now.size), name, place)
            for name, now in chosen.items()
            for place, option in enumerate(options[name])
            if 0 < option.size - now.size <= spare and option.divergence < now.divergence
        ]
        if not steps:
            return {name: option.type for name, option in chosen.items()}
        _, name, place = max(steps)
        spare -= options[name][place].size - chosen[name].size
        chosen[name] = options[name][place]
