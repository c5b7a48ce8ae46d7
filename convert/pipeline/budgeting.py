"""Work out what a budget leaves for the weights, and let `quantizing.budget` spend it."""

from dataclasses import replace

from gguf_tools.planning.named_types import by_flag
from gguf_tools.planning.output_spec import OutputSpec
from gguf_tools.tensors.names import OUTPUT

from ..measuring.fisher import require_gradients
from ..quantizing.budget import allocate, options_for
from .measuring import Statistics
from .type_choice import TypeChoice

# Held back from a budget for the keys of an importance matrix, and for the padding and headers of parts.
_SPARE_BYTES = 512


def within_budget(unbudgeted: TypeChoice, statistics: Statistics) -> OutputSpec:
    """The output with a type assigned to each weight that no option gives one. Raises `Error` if none can fit."""
    spec, options, planned = unbudgeted.model.spec, unbudgeted.output.types, unbudgeted.plan()
    held = {*unbudgeted.tensors, *([OUTPUT] if options.leave_output_tensor else [])}
    free = {name: spec.defaults[name] for name, it in spec.weights.items() if it.follows_type and name not in held}
    if options.target_size:
        flag, unbudgeted_bytes = "--target-size", sum(part.size for part in planned.parts.values()) + _SPARE_BYTES
    else:
        flag, unbudgeted_bytes = "--target-bpw", sum(tensor.size for tensor in planned.plan.tensors)
    budget = options.budget_bytes(planned.plan.parameters)
    fixed_bytes = unbudgeted_bytes - sum(tensor.size for tensor in free.values())
    mean_bits = 8 * (budget - fixed_bytes) / max(sum(tensor.weights for tensor in free.values()), 1)

    prepared, importance = statistics.prepared_for(unbudgeted.model), unbudgeted.importance
    weighted = prepared.sites_with_head if unbudgeted.uses_gptq else importance.sums if importance else ()
    defaults = {name: tensor.type for name, tensor in free.items()}
    require_gradients(prepared)
    transforms, fisher = {name: spec.weights[name].transform for name in free}, statistics.fisher
    priced = options_for(defaults, prepared, fisher, transforms, weighted, mean_bits, with_gptq=unbudgeted.uses_gptq)
    picked = allocate(priced, fixed_bytes, budget, has_importance=bool(weighted))
    return replace(unbudgeted.output, assigned={name: by_flag(kind, flag) for name, kind in picked.items()})
