"""Work out what a budget leaves for the weights, and let `quantizing.budget` spend it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gguf_tools.common.errors import Error, some
from gguf_tools.container import types
from gguf_tools.container.header import padded
from gguf_tools.container.types import GgmlType
from gguf_tools.planning.named_types import by_flag
from gguf_tools.planning.output_spec import OutputSpec
from gguf_tools.planning.peaks import SCALED_TYPES
from gguf_tools.planning.plan import PlannedTensor
from gguf_tools.tensors.names import OUTPUT, SCALE_SUFFIXES, scale_name

from ..measuring.fisher import require_gradients
from ..quantizing.budget import TypeOption, allocate, divergences_of, listed_candidates, usual_candidates
from .map_file import has_map_file
from .measuring import Statistics
from .modules import sharing_modules
from .type_choice import TypeChoice

# Held back from a budget for the keys of an importance matrix, and for the padding and headers of parts.
_SPARE_BYTES = 512
# And with FP4, for the two keys of the tags, and for the guard.
_FP4_SPARE_BYTES, _GUARD_BYTES = 256, 4
# What a header takes beside a name: for a vector, and for a tag.
_VECTOR_INFO_BYTES, _TAG_BYTES = 32, 9
_PART_BYTES = 256  # more than the header of an empty part


def within_budget(unbudgeted: TypeChoice, statistics: Statistics) -> OutputSpec:
    """The output with a type assigned to each weight that no option gives one. Raises `Error` if none can fit."""
    spec, options, planned = unbudgeted.model.spec, unbudgeted.output.types, unbudgeted.plan()
    held = {*unbudgeted.tensors, *([OUTPUT] if options.leave_output_tensor else [])}
    free = {name: spec.defaults[name] for name, it in spec.weights.items() if it.follows_type and name not in held}
    alignment, named = planned.plan.alignment, unbudgeted.tensors.values()
    if options.target_size:
        flag, unbudgeted_bytes = "--target-size", sum(part.size for part in planned.parts.values()) + _SPARE_BYTES
    else:
        flag, unbudgeted_bytes = "--target-bpw", sum(tensor.size for tensor in planned.plan.tensors)
    if options.budgets_fp4 or any(tensor.type.is_fp4 for tensor in named):
        unbudgeted_bytes += _FP4_SPARE_BYTES + alignment if options.target_size else _GUARD_BYTES
    unbudgeted_bytes += sum(_bytes_beside(it, it.type, unbudgeted, alignment) for it in named)
    budget = options.budget_bytes(planned.plan.parameters)
    fixed_bytes = unbudgeted_bytes - sum(tensor.size for tensor in free.values())
    mean_bits = 8 * (budget - fixed_bytes) / max(sum(tensor.weights for tensor in free.values()), 1)

    prepared, importance = statistics.prepared_for(unbudgeted.model), unbudgeted.importance
    weighted = prepared.sites_with_head if unbudgeted.uses_gptq else importance.sums if importance else ()
    if options.budget_types:
        kinds = {name: listed_candidates(name, spec, options.budget_types, prepared, weighted) for name in free}
    else:
        kinds = {name: usual_candidates(name, spec, mean_bits, prepared, weighted) for name in free}
    sizes = {
        name: {
            kind: padded(kind.bytes_for(it.weights), alignment) + _bytes_beside(it, kind, unbudgeted, alignment)
            for kind in kinds[name]
        }
        for name, it in free.items()
    }
    _require_room(sizes, fixed_bytes, budget, options.budget_types, has_importance=bool(weighted))

    require_gradients(prepared)
    rated = divergences_of(kinds, spec, prepared, statistics.fisher, weighted, with_gptq=unbudgeted.uses_gptq)
    groups = _groups(kinds, sharing_modules(prepared.model, free) if has_map_file(options) else [])
    priced = {
        first: [
            TypeOption(kind, sum(sizes[name][kind] for name in group), sum(rated[name][kind] for name in group))
            for kind in kinds[first]
        ]
        for first, group in groups.items()
    }
    picked = {name: kind for first, kind in allocate(priced, fixed_bytes, budget).items() for name in groups[first]}
    return replace(unbudgeted.output, assigned={name: by_flag(picked[name], flag) for name in free})


def _bytes_beside(tensor: PlannedTensor, kind: GgmlType, choice: TypeChoice, alignment: int) -> int:
    """The most that the scales and the tag of a weight add to the budget, if it has this type."""
    suffixes: Sequence[str] = ()
    if kind in SCALED_TYPES and not (tensor.copied and kind == tensor.type):
        suffixes = SCALE_SUFFIXES if kind == types.NVFP4 and choice.uses_gptq else SCALE_SUFFIXES[:1]
    data = types.F32.bytes_for(tensor.source.matrices)
    if not choice.output.types.target_size:  # bits per weight count no header
        return data * len(suffixes)
    each = padded(data, alignment) + _VECTOR_INFO_BYTES
    if tensors_in_a_part := choice.output.splitting.split_max_tensors:
        each += (_PART_BYTES + alignment) // tensors_in_a_part + 1
    tag = _TAG_BYTES + len(tensor.name.encode()) if kind.is_fp4 else 0
    return tag + sum(each + len(scale_name(tensor.name, suffix).encode()) for suffix in suffixes)


def _require_room(
    sizes: Mapping[str, Mapping[GgmlType, int]],
    fixed: int,
    budget: int,
    listed: Sequence[GgmlType],
    *,
    has_importance: bool,
) -> None:
    """Raise `Error` if the smallest types are over the budget, or no weight can take any of the `listed` ones."""
    unusable = [kind.name for kind in listed if sizes and not any(kind in own for own in sizes.values())]
    why = (
        f"No weight of this model can take {some(unusable)}: a type's blocks must divide the rows, NVFP4 and F8_E4M3 "
        "need a scale that llama.cpp applies, and the types under Q2_K need --calibrate."
    )
    if unusable and len(unusable) == len(listed):
        raise Error(f"{why} Give other --budget-types.")
    smallest = fixed + sum(min(own.values()) for own in sizes.values())
    if smallest <= budget:
        return
    remedy = "Allow more." if has_importance else "Allow more, or add --calibrate for the types under Q2_K."
    if listed:
        remedy = f"{why} " * bool(unusable) + "Allow more, or add a smaller type to --budget-types."
    raise Error(f"The smallest file of this model takes {smallest} bytes, over the {budget} asked for. {remedy}")


def _groups(kinds: Mapping[str, list[GgmlType]], sharing: Sequence[list[str]]) -> dict[str, list[str]]:
    """The weights that get one type, by the first of them. A map has one entry for all that share a module."""
    groups = {name: [name] for name in kinds}
    for first, *others in sharing:
        groups[first] += [groups.pop(name)[0] for name in others if kinds[name] == kinds[first]]
    return groups
