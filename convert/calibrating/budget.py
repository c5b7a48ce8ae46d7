"""Pick each weight's type for the least divergence within a number of bytes."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gguf_tools.codecs.coding import decode, encode, levels_of
from gguf_tools.common.arrays import Floats
from gguf_tools.common.errors import Error
from gguf_tools.container import types
from gguf_tools.container.header import DEFAULT_ALIGNMENT, padded
from gguf_tools.container.types import GgmlType
from gguf_tools.planning.importance import column_weights
from gguf_tools.tensors.operations import take
from gguf_tools.tensors.sources import Source

from ..mapping.builder import Mapped, Role
from ..running.sites import Site, sites_of
from .prepared import Prepared
from .sensitivity import Sensitivity

logger = logging.getLogger(__name__)

# The types to choose from, for rows that 256 divides and for rows that only 32 does.
_WIDE = (types.Q2_K, types.Q3_K, types.IQ4_XS, types.Q4_K, types.Q5_K, types.Q6_K, types.Q8_0)
_NARROW = (types.IQ4_NL, types.Q4_0, types.Q4_1, types.Q5_0, types.Q5_1, types.Q8_0)
_SAMPLED_WEIGHTS = 1 << 16


@dataclass(frozen=True)
class Option:
    """A type that a weight could have, with its bytes in the file and the KL divergence that it would add."""

    type: GgmlType
    size: int
    divergence: float


def options_for(
    defaults: Mapping[str, GgmlType],
    tensors: Mapping[str, Mapped],
    prepared: Prepared,
    sensitivity: Sensitivity,
    *,
    weighted: bool,
    feedback: bool,
) -> dict[str, list[Option]]:
    """Price the types that fit each weight in `defaults`, by its measured `sensitivity` and a sample of its rows.

    A weight's default type is among its options, and adds no divergence. `weighted` says that the weights will be
    encoded with their importance, and `feedback` that they will get error feedback, which not every type can take.
    """
    lookups = sites_of(tensors, prepared.runner.parameters, Role.EMBEDDING)
    logger.info("Pricing the types of %d weights", len(defaults))
    options = {}
    for name, default in defaults.items():
        source = tensors[name].source
        site, lookup = prepared.sites.get(name), lookups.get(name)
        # No gradient passes through an indexer's choice of tokens, though an error in its weights changes that.
        is_measured = bool(site or lookup) and ".indexer" not in name
        kinds = _candidates(source, feedback=feedback, is_measured=is_measured)
        matmul = site
        if site is None and name == "token_embd.weight" and "output.weight" not in tensors:
            matmul = Site(prepared.runner.head_name, source, slice(None))  # the embedding is also the head

        divergences = np.zeros(len(kinds))
        for expert, rows in enumerate(_sampled_rows(source)):
            # What a squared error in each column adds to the divergence.
            prices = np.zeros(source.row_length)
            if matmul:
                prices += _column_prices(sensitivity, matmul, expert)
            importance = column_weights(prices.astype(np.float32)) if weighted and site else None
            if lookup:
                prices += sensitivity.divergence((lookup.parameter, 0), 1 / source.row_length)
            divergences += [_column_errors(kind, rows, importance) @ prices for kind in kinds]

        priced = [*zip(kinds, divergences.tolist(), strict=True), (default, 0.0)]
        options[name] = [Option(kind, _size_in_file(source, kind), divergence) for kind, divergence in priced]
    return options


def _candidates(source: Source, *, feedback: bool, is_measured: bool) -> list[GgmlType]:
    if source.row_length % 32:
        return []
    if not is_measured:  # nothing is known of it, so it is kept safe
        return [types.Q8_0]
    kinds = _WIDE if source.row_length % 256 == 0 else _NARROW
    return [kind for kind in kinds if not feedback or levels_of(kind) is not None]  # feedback needs them


def _column_prices(sensitivity: Sensitivity, site: Site, expert: int) -> NDArray[np.floating]:
    key = site.parameter, expert
    tokens = sensitivity.counts[key]
    if not tokens:
        return np.zeros(site.source.row_length)
    mean_squares: NDArray[np.floating] = sensitivity.sums_of(key)[site.columns] / tokens
    return sensitivity.divergence(key, 1.0) * mean_squares


def _column_errors(kind: GgmlType, rows: Floats, importance: Floats | None) -> Floats:
    """The mean squared error that this type leaves in each column."""
    errors = decode(kind, encode(kind, rows, importance)) - rows
    return np.asarray((errors**2).mean(0))


def _size_in_file(source: Source, kind: GgmlType) -> int:
    return padded(kind.bytes_for(math.prod(source.shape)), DEFAULT_ALIGNMENT)


def _sampled_rows(source: Source) -> list[Floats]:
    """Evenly spaced rows of each expert's matrix."""
    wanted = _SAMPLED_WEIGHTS // source.row_length // source.matrices
    count = min(max(wanted, 2), source.matrix_rows)
    sample = take(source, -2, np.linspace(0, source.matrix_rows - 1, count).astype(np.intp))
    return [sample.floats(matrix * count, (matrix + 1) * count) for matrix in range(source.matrices)]


def allocate(options: Mapping[str, list[Option]], fixed: int, budget: int) -> dict[str, GgmlType]:
    """Pick a type for each weight, so that their bytes and the `fixed` bytes of all else stay within `budget`.

    It starts from the smallest types, and keeps buying the upgrade that saves the most divergence for each byte.
    Raises `Error` if even the smallest types are over the budget.
    """
    chosen = {name: min(each, key=lambda option: (option.size, option.divergence)) for name, each in options.items()}
    smallest = fixed + sum(option.size for option in chosen.values())
    if smallest > budget:
        raise Error(f"The smallest file of this model takes {smallest} bytes, over the {budget} asked for. Allow more.")
    spare = budget - smallest
    while upgrades := _affordable_upgrades(options, chosen, spare):
        _, name, index = max(upgrades)
        spare -= options[name][index].size - chosen[name].size
        chosen[name] = options[name][index]
    logger.info("The chosen types leave %d of %d bytes unused", spare, budget)
    return {name: option.type for name, option in chosen.items()}


def _affordable_upgrades(
    options: Mapping[str, list[Option]], chosen: Mapping[str, Option], spare: int
) -> list[tuple[float, str, int]]:
    """Each is the divergence saved for a byte, the weight's name, and the index among its options."""
    upgrades = []
    for name, current in chosen.items():
        for index, option in enumerate(options[name]):
            extra_bytes = option.size - current.size
            if 0 < extra_bytes <= spare and option.divergence < current.divergence:
                upgrades.append(((current.divergence - option.divergence) / extra_bytes, name, index))
    return upgrades
