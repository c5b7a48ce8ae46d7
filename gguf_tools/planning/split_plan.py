"""Cut a plan into parts, as llama.cpp loads them: the first holds the metadata, and each its place in the set."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..common.errors import Error
from ..container.header import ALIGNMENT_KEY, padded
from ..container.parts import COUNT_KEY, NUMBER_KEY, TENSORS_KEY, part_path
from ..container.values import Kind, scalar
from ..options import SplitOptions
from ..runtimes.projectors import is_projector
from .plan import Plan, PlannedTensor

_PART_HEADER_BYTES = 256  # more than the split.* keys and the padding take
_TENSOR_INFO_BYTES = 96  # and than the entry of a tensor takes, beside its name
_MAX_PARTS = 0xFFFF


def split_plan(plan: Plan, whole: Path, options: SplitOptions, part_of: Mapping[str, int] | None) -> dict[Path, Plan]:
    """The plan of each file, in order; `whole` is the path if there is only one. `part_of` overrides the limits.

    Raises `Error` if that makes more parts than GGUF can number, or splits a projector.
    """
    starts_empty = options.no_tensor_first_split and bool(plan.tensors)
    groups = _by_limits(plan, options, starts_empty) if part_of is None else _as_input(plan, part_of)
    if starts_empty and groups[0]:
        groups.insert(0, [])
    if len(groups) == 1:
        return {whole: plan}
    if is_projector(plan.metadata):
        raise Error("libmtmd reads a projector from one file. Leave out the options that split it.")
    if len(groups) > _MAX_PARTS:
        raise Error(f"That would make {len(groups)} parts, and GGUF allows {_MAX_PARTS}. Make the parts larger.")
    parts = {}
    for index, tensors in enumerate(groups):
        keys = {key: value for key, value in plan.metadata.items() if index == 0 or key == ALIGNMENT_KEY}
        keys[NUMBER_KEY] = scalar(Kind.UINT16, index)
        keys[COUNT_KEY] = scalar(Kind.UINT16, len(groups))
        keys[TENSORS_KEY] = scalar(Kind.INT32, len(plan.tensors))
        parts[part_path(whole, index, len(groups))] = replace(plan, metadata=keys, tensors=tensors)
    return parts


def _by_limits(plan: Plan, options: SplitOptions, starts_empty: bool) -> list[list[PlannedTensor]]:
    """A limit on bytes is for the whole file. A tensor that is larger by itself gets a part of its own."""
    most_bytes, most_tensors = options.split_max_size, options.split_max_tensors
    if not most_bytes and not most_tensors:
        return [plan.tensors]
    groups: list[list[PlannedTensor]] = [[]]
    size = empty_size = _PART_HEADER_BYTES + plan.alignment
    if not starts_empty:
        size += len(replace(plan, tensors=[]).encoded_header)
    for tensor in plan.tensors:
        more = padded(tensor.size, plan.alignment) + _TENSOR_INFO_BYTES + len(tensor.name.encode(errors="replace"))
        is_too_large = most_bytes and size + more > most_bytes and size > empty_size
        if is_too_large or len(groups[-1]) == most_tensors:
            groups.append([])
            size = empty_size
        groups[-1].append(tensor)
        size += more
    return groups


def _as_input(plan: Plan, part_of: Mapping[str, int]) -> list[list[PlannedTensor]]:
    groups: list[list[PlannedTensor]] = [[] for _ in range(max(part_of.values(), default=0) + 1)]
    part = 0
    for tensor in plan.tensors:
        part = part_of.get(tensor.name, part)  # a new scale stays with its weight
        groups[part].append(tensor)
    return groups
