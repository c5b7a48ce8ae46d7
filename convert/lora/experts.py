"""LoRA on transformers' fused experts, which PEFT calls `target_parameters`.

One pair of matrices holds the updates of all experts. Expert `e` has the rows `e * rank` to `(e + 1) * rank` of A, and
every column of B whose number is `e` modulo the count of experts.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.common.errors import Error
from gguf_tools.storage.range_cache import shared_reads
from gguf_tools.tensors.derived import Operation, decoded
from gguf_tools.tensors.sources import Source

from ..checkpoint.names import canonical, spellings
from ..checkpoint.raw import FLOATS, RawTensor
from ..formats.layouts.adjusted import low_rank_product
from .kinds import MERGE_IN_PEFT
from .variants import WHY_DECODED

# PEFT wraps the experts once for each parameter, and saves no parameter's name: only how deep its wrapper lies.
_FACTOR = re.compile(r"(?P<experts>.*\.experts)(?P<depth>(\.base_layer)*)\.lora_(?P<factor>[AB])(\.default)?\.weight")
_PARAMETERS = ("gate_up_proj", "up_proj", "down_proj")  # in transformers' order, so from the innermost wrapper out
_STORED = re.compile(r"(?P<block>.*)\.(experts\.((?P<expert>\d+)\.)?(?P<part>\w+)|(?P<linear>(in|out)put_linear))")
_OTHER_NAMES = {
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
    "input_linear": "gate_up_proj",
    "output_linear": "down_proj",
}
_BLOCK = re.compile(r"\.(mlp|block_sparse_moe|moe|ffn)$")  # checkpoints and transformers differ in what they call it


@dataclass(frozen=True)
class FusedUpdate:
    """What an adapter adds to one fused parameter."""

    name: str  # the parameter's, in transformers
    a: RawTensor
    b: RawTensor


@dataclass(frozen=True)
class FusedSlice:
    """Where a weight of the base lies in a fused parameter."""

    update: FusedUpdate
    expert: int | None  # None if the weight holds all experts
    half: int | None  # 0 for the gate and 1 for up, if the base stores the two apart


def is_experts_factor(tensor: RawTensor) -> bool:
    """Whether an adapter's tensor is the A or B of fused experts."""
    return _FACTOR.fullmatch(tensor.name) is not None


def read_updates(factors: Collection[RawTensor], targets: Collection[str]) -> dict[tuple[str, str], FusedUpdate]:
    """The updates by block and parameter. Raises `Error` if the factors are not those that `targets` implies."""
    wrappers: dict[str, dict[int, dict[str, RawTensor]]] = {}
    for tensor in factors:
        match = _FACTOR.fullmatch(tensor.name)
        assert match
        by_depth = wrappers.setdefault(match["experts"].removeprefix("base_model.model."), {})
        by_depth.setdefault(len(match["depth"]), {})[match["factor"]] = tensor

    updates = {}
    for experts, by_depth in wrappers.items():
        targeted = [name for name in _PARAMETERS if is_targeted(f"{experts}.{name}", targets)]
        if "gate_up_proj" in targeted and "up_proj" in targeted:  # experts have only one of the two
            targeted.remove("up_proj")
        pairs = [by_depth[depth] for depth in sorted(by_depth, reverse=True)]
        if len(pairs) != len(targeted) or any(len(pair) != 2 for pair in pairs):
            raise Error(f"The adapter's tensors for {experts} are not those of its target_parameters. {MERGE_IN_PEFT}")
        block = _block_key(canonical(experts).removesuffix(".experts"))
        for parameter, pair in zip(targeted, pairs, strict=True):
            updates[block, parameter] = FusedUpdate(f"{experts}.{parameter}", pair["A"], pair["B"])
    return updates


def find_place(key: str, updates: dict[tuple[str, str], FusedUpdate]) -> FusedSlice | None:
    """The place of the base's weight with this canonical name; None if no update touches it."""
    match = _STORED.fullmatch(re.sub(r"\.moe\.(?=(gate|up|down)_proj$)", ".moe.experts.", key))  # Step's stacks
    if not match:
        return None
    block, part = _block_key(match["block"]), match["part"] or match["linear"]
    part = _OTHER_NAMES.get(part, part)
    expert = int(match["expert"]) if match["expert"] else None
    if (block, part) in updates:
        return FusedSlice(updates[block, part], expert, half=None)
    halves = ("gate_proj", "up_proj")
    if part in halves and (block, "gate_up_proj") in updates:
        return FusedSlice(updates[block, "gate_up_proj"], expert, halves.index(part))
    return None


def plus_update(
    source: Source, place: FusedSlice, rank: int, strength: float, *, model_type: str, peft_version: str | None
) -> Source:
    """The base's weight with its share of the update added. Raises `Error` if the shapes do not fit."""
    a, b = place.update.a, place.update.b
    inputs = source.row_length
    outputs = source.matrix_rows * (1 if place.half is None else 2)
    count = source.matrices if place.expert is None else math.prod(a.shape[:1]) // rank
    usual = ((count * rank, inputs), (outputs, count * rank))
    turned = ((count * rank, outputs), (inputs, count * rank))
    has_expert = place.expert is None or place.expert < count
    if (a.shape, b.shape) not in (usual, turned) or not has_expert or not {a.dtype, b.dtype} <= set(FLOATS):
        raise Error(
            f"The adapter's A and B for {place.update.name} are {a.description} and {b.description}, which do not "
            f"fit rank {rank} and the base's experts. Give the base that it was trained on with --base."
        )

    if place.half is None:
        rows = range(outputs)
    elif model_type == "gpt_oss":  # its gate and up are interleaved
        rows = range(place.half, outputs, 2)
    else:
        rows = range(place.half * source.matrix_rows, (place.half + 1) * source.matrix_rows)
    is_turned = turns_squares(model_type, peft_version) if usual == turned else (a.shape, b.shape) == turned
    return _PlusUpdate(
        inputs=(source,),
        update=place.update,
        first_expert=place.expert or 0,
        fused_rows=rows,
        rank=rank,
        strength=strength,
        is_turned=is_turned,
        **decoded(source, WHY_DECODED),
    )


def turns_squares(model_type: str, peft_version: str | None) -> bool:
    """Whether A spans the outputs and B the inputs, for experts whose shape cannot tell.

    Up to 0.19.0, PEFT took experts to be stored with inputs first. Now it takes only gpt-oss's to be, though Llama 4's
    are too. 0.19.0 itself had gpt-oss's the wrong way round.
    """
    release = tuple(int(number) for number in re.findall(r"\d{1,9}", peft_version or "")[:3])
    if model_type == "gpt_oss":
        return release == (0, 19, 0)
    is_inputs_first = model_type.startswith("llama4")
    is_taken_for_inputs_first = release <= (0, 19, 0)
    return is_inputs_first != is_taken_for_inputs_first


def _block_key(block: str) -> str:
    return _BLOCK.sub("", block)


def is_targeted(parameter: str, targets: Collection[str]) -> bool:
    """Whether PEFT's `target_parameters` name this parameter, by the whole of its name or by its end."""
    return any(f".{name}".endswith(f".{target}") for name in spellings(parameter) for target in targets)


@dataclass(frozen=True, kw_only=True, eq=False)
class _PlusUpdate(Operation):
    update: FusedUpdate
    first_expert: int
    fused_rows: range  # the fused parameter's row for each row of a matrix
    rank: int
    strength: float
    is_turned: bool  # A spans the outputs, and B the inputs

    def floats(self, start: int, stop: int) -> Floats:
        """The source's rows, plus the same rows of each expert's update."""
        values = self.source.floats(start, stop)
        height = self.matrix_rows
        for top in range(start - start % height, stop, height):
            first, last = max(start, top), min(stop, top + height)
            rows = self.fused_rows[first - top : last - top]
            with shared_reads(self.update.b.size):  # every expert's columns are spread over all of B
                up, down = self._factors(self.first_expert + top // height, rows)
            values[first - start : last - start] += low_rank_product(up * np.float32(self.strength), down)
        return values

    def _factors(self, expert: int, rows: range) -> tuple[Floats, Floats]:
        """Two matrices whose product is these rows of the expert's update."""
        a, b = self.update.a, self.update.b
        count = a.shape[0] // self.rank
        own_a = a.float_rows(expert * self.rank, (expert + 1) * self.rank)
        if self.is_turned:
            return own_a.T[np.array(rows)], b.floats()[:, expert::count].T
        return b.float_rows(rows[0], rows[-1] + 1)[:: rows.step, expert::count], own_a
