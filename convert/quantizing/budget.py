"""Pick each weight's type for the least divergence within a number of bytes."""

import heapq
import logging
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from gguf_tools.codecs.coding import decode, encode
from gguf_tools.common.arrays import Floats
from gguf_tools.common.steps import log_step
from gguf_tools.container import types
from gguf_tools.container.types import GgmlType
from gguf_tools.planning.global_scales import takes_scale
from gguf_tools.planning.importance import column_weights
from gguf_tools.planning.low_bits import TERNARY, is_ternary
from gguf_tools.planning.model_spec import ModelSpec
from gguf_tools.planning.peaks import SCALED_TYPES, magnitudes_of, scale_for
from gguf_tools.tensors.input_transform import InputTransform
from gguf_tools.tensors.names import without_layer
from gguf_tools.tensors.operations import take
from gguf_tools.tensors.sources import Source
from gguf_tools.workers.threads import run_in_order

from ..measuring.fisher import Fisher
from ..measuring.prepared import Prepared
from ..running.sites import Site
from .input_rounding import input_rounding_divergences

logger = logging.getLogger(__name__)

# The types to choose from, for rows that 256 divides and for rows that only 32 does.
_GRIDS = (types.IQ1_S, types.IQ1_M, types.IQ2_XXS, types.IQ2_XS, types.IQ2_S, types.IQ3_XXS, types.IQ3_S)
_ONE_SCALE = (types.Q1_0, types.Q2_0)
_WIDE = (*_ONE_SCALE, *_GRIDS, types.Q2_K, types.Q3_K, types.IQ4_XS, types.Q4_K, types.Q5_K, types.Q6_K, types.Q8_0)
_WITH_FINE_INPUTS = (types.IQ4_NL, types.Q5_0, types.Q5_1)  # they may pay where an input has outliers
_NARROW = (*_ONE_SCALE, types.IQ4_NL, types.Q4_0, types.Q4_1, types.Q5_0, types.Q5_1, types.Q8_0)
# A weight gets these only with its importance. They take long to rate, so they are left out where the budget allows
# this many bits more: a weight would have to matter 16 times less than the usual one.
_LOW_BITS = (*_ONE_SCALE, *_GRIDS)
_BITS_UNDER_THE_MEAN = 2
# After GPTQ and YAQA, these weights' divergence over its estimate, relative to the others', on SmolLM2-135M.
_LEFT_BY_GPTQ = {"attn_q.weight": 0.6, "attn_k.weight": 0.6, "attn_v.weight": 1.6, "attn_output.weight": 1.2}
# GPTQ spreads the cost of the columns that matter most, so that this power mean of the Fisher's diagonal predicts what
# it leaves: within 10% for any type, in layers of SmolLM2-1.7B.
_POWER_WITH_GPTQ = 0.25
_SAMPLED_WEIGHTS = 1 << 16


@dataclass(frozen=True)
class TypeOption:
    """A type that a weight could have, with its bytes in the file and the KL divergence that it would add."""

    type: GgmlType
    size: int
    divergence: float


def usual_candidates(
    name: str, spec: ModelSpec, mean_bits: float, prepared: Prepared, weighted: Container[str]
) -> list[GgmlType]:
    """The types that a weight may get, with its default. `mean_bits` is what the budget allows for each value."""
    source, default = spec.weights[name].source, spec.defaults[name].type
    if not _is_rated(name, prepared):
        kinds: Sequence[GgmlType] = [types.Q8_0]
    else:
        kinds = _NARROW if source.row_length % 256 else (*_WIDE, *_WITH_FINE_INPUTS, *TERNARY)
    least_bits = mean_bits - _BITS_UNDER_THE_MEAN
    worthwhile = [kind for kind in kinds if kind not in _LOW_BITS or 8 * kind.size / kind.block >= least_bits]
    return [
        *(kind for kind in worthwhile if kind != default and _is_safe(kind, name, spec, prepared, weighted)),
        default,
    ]


def listed_candidates(
    name: str, spec: ModelSpec, listed: Sequence[GgmlType], prepared: Prepared, weighted: Container[str]
) -> list[GgmlType]:
    """Those of the `listed` types that a weight may get. If there are none, it gets Q8_0 or stays as it is."""
    default = spec.defaults[name]
    safe = [kind for kind in listed if kind == default.type or _is_safe(kind, name, spec, prepared, weighted)]
    if safe and _is_rated(name, prepared):
        return safe
    stays = default.type.is_quantized or default.source.row_length % types.Q8_0.block
    return [default.type if stays else types.Q8_0]


def _is_rated(name: str, prepared: Prepared) -> bool:
    """If not, nothing is known of it, so it is kept safe."""
    # No gradient passes through an indexer's choice of tokens, though an error in its weights changes that.
    return (name in prepared.sites_with_head or name in prepared.lookups) and ".indexer" not in name


def _is_safe(kind: GgmlType, name: str, spec: ModelSpec, prepared: Prepared, weighted: Container[str]) -> bool:
    source = spec.weights[name].source
    if source.row_length % kind.block:
        return False
    if kind in SCALED_TYPES:
        return takes_scale(spec, name)
    if kind in TERNARY:
        return is_ternary(prepared.model.tensors[name].source)
    # A rare token's row would be lost, and the sample of text does not show that.
    return kind not in _LOW_BITS or kind == types.IQ3_S or (name in weighted and name not in prepared.lookups)


def divergences_of(
    candidates: Mapping[str, Sequence[GgmlType]],
    spec: ModelSpec,
    prepared: Prepared,
    fisher: Fisher,
    weighted: Container[str],
    *,
    with_gptq: bool,
) -> dict[str, dict[GgmlType, float]]:
    """What each type of each weight adds, by the rounding of its values and of its inputs. Its default adds nothing.

    The `weighted` ones will be encoded with their importance, and `with_gptq` by GPTQ, if their type has blocks.
    """
    log_step("Estimating the divergence of each type in %d weights", len(candidates))

    def rate(name: str, kinds: Sequence[GgmlType]) -> dict[GgmlType, float]:
        transform, site = spec.weights[name].transform, prepared.sites_with_head.get(name)
        rated = dict.fromkeys(kinds, 0.0)
        others = [kind for kind in kinds if kind != spec.defaults[name].type]
        if floats := [kind for kind in others if kind.block == 1]:  # a CPU does not round their inputs
            divergences = _of_values(floats, name, transform, prepared, fisher, is_weighted=False, with_gptq=False)
            rated |= zip(floats, divergences.tolist(), strict=True)
        if blocks := [kind for kind in others if kind.block > 1]:
            divergences = _of_values(
                blocks, name, transform, prepared, fisher, is_weighted=name in weighted, with_gptq=with_gptq
            )
            if site:
                divergences += input_rounding_divergences(blocks, fisher, site, transform)
            rated |= zip(blocks, divergences.tolist(), strict=True)
        return rated

    jobs = (partial(rate, *each) for each in candidates.items())
    return {job.args[0]: rated for job, rated in run_in_order(jobs, torch.get_num_threads())}


def _of_values(
    kinds: Sequence[GgmlType],
    name: str,
    transform: InputTransform | None,
    prepared: Prepared,
    fisher: Fisher,
    *,
    is_weighted: bool,
    with_gptq: bool,
) -> NDArray[np.float64]:
    source = prepared.model.tensors[name].source
    site, lookup = prepared.sites_with_head.get(name), prepared.lookups.get(name)
    uses_gptq = is_weighted and (with_gptq or bool(transform and transform.block_size > 1))
    divergences = np.zeros(len(kinds))
    by_expert = _diagonal_fisher(fisher, site) if site else np.zeros((source.matrices, source.row_length))
    of_lookups = fisher.embedding_diagonal(lookup.parameter) if lookup else None
    for expert, (rows, diagonal) in enumerate(zip(_sampled_rows(source), by_expert, strict=True)):
        if transform:
            rows, diagonal = transform.of_weights(rows, expert), _after(transform, expert, diagonal, uses_gptq)
        if uses_gptq:
            diagonal = np.full_like(diagonal, np.mean(diagonal**_POWER_WITH_GPTQ) ** (1 / _POWER_WITH_GPTQ))
        importance = column_weights(diagonal.astype(np.float32)) if is_weighted else None
        diagonal += 0 if of_lookups is None else of_lookups.mean()
        divergences += [_column_errors(kind, rows, importance) @ diagonal for kind in kinds]
    divergences *= _LEFT_BY_GPTQ.get(without_layer(name), 1) if with_gptq else 1
    return divergences


def _diagonal_fisher(fisher: Fisher, site: Site) -> NDArray[np.float64]:
    """For each expert, what a squared error in each column adds to the divergence.

    Other text uses other experts, and a few tokens say little, so each also takes half from the mean of all.
    """
    diagonal = np.zeros((site.source.matrices, site.source.row_length))
    for expert in range(len(diagonal)):
        if (own := fisher.diagonal((site.parameter, expert))) is not None:
            diagonal[expert] = own[site.columns]
    return np.asarray((diagonal + diagonal.mean()) / 2 if len(diagonal) > 1 else diagonal)


def _after(transform: InputTransform, expert: int, diagonal: NDArray[np.float64], uses_gptq: bool) -> np.ndarray:
    """The diagonal Fisher of the transformed columns. A rotation evens it out, and GPTQ gains that back."""
    blocks = (diagonal / np.square(transform.scales_of(expert))).reshape(-1, 1 if uses_gptq else transform.block_size)
    return np.repeat(blocks.mean(1), blocks.shape[1])


def _column_errors(kind: GgmlType, rows: Floats, importance: Floats | None) -> Floats:
    """The mean squared error that this type leaves in each column, against what it leaves of the weights."""
    scale = np.float32(scale_for([magnitudes_of(rows, kind)], kind) if kind in SCALED_TYPES else 1)
    squares = (decode(kind, encode(kind, rows / scale, importance)) * scale - rows) ** 2
    kept = 1 - squares.sum() / max((rows**2).sum(), 1e-30)  # rounding also shrinks them, by a third at one bit
    return np.asarray(squares.mean(0) / max(kept, 0.1))


def _sampled_rows(source: Source) -> list[Floats]:
    """Evenly spaced rows of each expert's matrix."""
    wanted = _SAMPLED_WEIGHTS // source.row_length // source.matrices
    count = min(max(wanted, 2), source.matrix_rows)
    sample = take(source, -2, np.linspace(0, source.matrix_rows - 1, count).astype(np.intp))
    return [sample.floats(matrix * count, (matrix + 1) * count) for matrix in range(source.matrices)]


def allocate(options: Mapping[str, list[TypeOption]], fixed: int, budget: int) -> dict[str, GgmlType]:
    """Pick a type for each weight, so that their bytes and the `fixed` bytes of all else stay within `budget`.

    It starts from the smallest types, which must fit, and keeps buying the upgrade that saves the most
    divergence for each byte.
    """
    chosen = {name: min(each, key=lambda option: (option.size, option.divergence)) for name, each in options.items()}
    spare = budget - fixed - sum(option.size for option in chosen.values())
    queue = [(-math.inf, name) for name in options]  # what each weight's best upgrade saves at most, negated
    heapq.heapify(queue)
    while queue:
        _, name = heapq.heappop(queue)
        if upgrade := _best_upgrade(options[name], chosen[name], spare):
            saving, option = upgrade
            if queue and queue[0] < (-saving, name):
                heapq.heappush(queue, (-saving, name))
                continue
            spare -= option.size - chosen[name].size
            chosen[name] = option
            heapq.heappush(queue, (-math.inf, name))
    logger.info("The chosen types leave %d of %d bytes unused", spare, budget)
    return {name: option.type for name, option in chosen.items()}


def _best_upgrade(options: list[TypeOption], current: TypeOption, spare: int) -> tuple[float, TypeOption] | None:
    """The affordable option that saves the most divergence for each added byte, after that saving."""
    better = [it for it in options if 0 < it.size - current.size <= spare and it.divergence < current.divergence]
    upgrades = [((current.divergence - it.divergence) / (it.size - current.size), it) for it in better]
    return max(upgrades, key=lambda upgrade: upgrade[0], default=None)
