"""Cut a plan into parts, as llama.cpp loads them: the first holds the metadata, and each its place in the set."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..common.errors import Error
from ..common.sizes import byte_count
from ..container.header import ALIGNMENT_KEY, padded
from ..container.parts import COUNT_KEY, NUMBER_KEY, TENSORS_KEY, part_path
from ..container.values import Kind, scalar
from ..options import WriteOptions
from .plan import Plan, PlannedTensor

_PART_HEADER_BYTES = 256  # more than the split.* keys and the padding take
_TENSOR_INFO_BYTES = 96  # and than the entry of a tensor takes, beside its name


def split(plan: Plan, whole: Path, options: WriteOptions, part_of: Mapping[str, int] | None) -> dict[Path, Plan]:
    starts_empty = bool(options.get("no_tensor_first_split") and plan.tensors)
    if part_of is not None:
        groups = _as_input(plan, part_of)
    else:
        size = options.get("split_max_size")
        groups = _by_limits(plan, byte_count(size) if size else None, options.get("split_max_tensors"), starts_empty)
    if starts_empty and groups[0]:
        groups.insert(0, [])
    if len(groups) == 1:
        return {whole: plan}
    if len(groups) > 0xFFFF:
        raise Error(f"That would make {len(groups)} parts, and GGUF allows 65535. Make the parts larger.")
    parts = {}
    for index, tensors in enumerate(groups):
        keys = {key: value for key, value in plan.metadata.items() if index == 0 or key == ALIGNMENT_KEY}
        keys[NUMBER_KEY], keys[COUNT_KEY] = scalar(Kind.UINT16, index), scalar(Kind.UINT16, len(groups))
        keys[TENSORS_KEY] = scalar(Kind.INT32, len(plan.tensors))
        parts[part_path(whole, index, len(groups))] = replace(plan, metadata=keys, tensors=tensors)
    return parts


def _by_limits(
    plan: Plan, most_bytes: int | None, most_tensors: int | None, starts_empty: bool
) -> list[list[PlannedTensor]]:
    """A limit on bytes is for the whole file. A tensor that is larger by itself gets a part of its own."""
    groups: list[list[PlannedTensor]] = [[]]
    empty = _PART_HEADER_BYTES + plan.alignment
    size = empty + (len(replace(plan, tensors=[]).encoded_header) if most_bytes and not starts_empty else 0)
    for tensor in plan.tensors:
        more = padded(tensor.size, plan.alignment) + _TENSOR_INFO_BYTES + len(tensor.name.encode(errors="replace"))
        is_full = most_bytes and size + more > most_bytes and size > empty
        if is_full or (most_tensors and len(groups[-1]) == most_tensors):
            groups.append([])
            size = empty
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
