"""The steps that both commands share: from a draft to plans, files and reports."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from .common.errors import Error
from .container import types
from .options import WriteOptions, files_named
from .planning.build_plan import assemble
from .planning.choose_types import Draft, named_types, retyped
from .planning.global_scales import global_scales
from .planning.importance import Importance, read_importance
from .planning.plan import Plan, PlannedTensor
from .planning.split_plan import split
from .runtimes.requirements import architecture_of
from .runtimes.scales import applies_scale
from .runtimes.targets import Target
from .storage.outputs import check_target
from .workers.cluster import on_cluster
from .workers.threads import on_threads
from .writing.report import Report, report_of
from .writing.write_plan import write_plans

Choice = dict[str, PlannedTensor]  # the weights that one target gives a type


@dataclass(frozen=True)
class Order:
    """What to make of a draft."""

    source: str
    inputs: Sequence[Path]
    targets: Sequence[Target | None]
    path_for: Callable[[str | None], Path]  # from the name of the file's type
    options: WriteOptions
    started: float


def choose(draft: Draft, order: Order, *, has_importance: bool = False) -> list[Choice]:
    named, has_importance = named_types(draft, order.options), has_importance or bool(order.options.get("imatrix"))
    return [retyped(draft, target, named, order.options, has_importance=has_importance) for target in order.targets]


def produce(
    draft: Draft, order: Order, choices: list[Choice], refine: Callable[[list[Choice]], list[Choice]] | None = None
) -> list[Report]:
    """`refine` may encode weights in its own way, once every check has passed."""
    options, dry_run = order.options, bool(order.options.get("dry_run"))
    importance = read_importance(Path(file)) if (file := options.get("imatrix")) else None
    if importance:
        draft = replace(draft, warnings=list(draft.warnings))
        choices = _with_importance(choices, importance, draft.warnings)
    scaled = _scaled_weights(draft, choices)
    # First with every global scale at 1, so that a refusal does not wait for the pass that finds them.
    ones = {name: (1.0,) * it.source.matrices for name, it in scaled.items()}
    outputs = _outputs(draft, order, _with_divisors(choices, ones), importance)
    for path in (path for _, parts in outputs for path in parts):
        check_target(path, [*order.inputs, *files_named(options)])
    if not dry_run:
        address = options.get("scheduler")
        with on_cluster(address) if address else nullcontext(on_threads(options.get("threads"))) as run:
            if scaled or refine:
                choices = _with_divisors(choices, global_scales({name: it.source for name, it in scaled.items()}, run))
                outputs = _outputs(draft, order, refine(choices) if refine else choices, importance)
            write_plans([parts for _, parts in outputs], run, options.get("progress"))
    seconds = time.perf_counter() - order.started
    return [report_of(plan, order.source, parts, dry_run=dry_run, seconds=seconds) for plan, parts in outputs]


def _outputs(
    draft: Draft, order: Order, choices: list[Choice], importance: Importance | None
) -> list[tuple[Plan, dict[Path, Plan]]]:
    keys, tags = importance.keys() if importance else {}, order.options.get("prec_a4") or {}
    defaults = {tensor.name: tensor for tensor in draft.tensors}
    has_fp4 = [any(tensor.type.is_fp4 for tensor in (defaults | choice).values()) for choice in choices]
    outputs, paths = [], set()
    for target, choice, takes_tags in zip(order.targets, choices, has_fp4, strict=True):
        plan = assemble(draft, target, choice, keys, tags if takes_tags or not any(has_fp4) else {}, order.options)
        paths.add(path := order.path_for(target.name if target else plan.file_type))
        outputs.append((plan, split(plan, path, order.options, draft.part_of)))
    if len(paths) < len(outputs):
        raise Error("Several types would go to one file. Put {ftype} in the output's name, and name each type once.")
    return outputs


def _with_importance(choices: list[Choice], importance: Importance, warnings: list[str]) -> list[Choice]:
    def uses_it(tensor: PlannedTensor) -> bool:
        return not tensor.copied and tensor.type.is_quantized

    rows = importance.rows_for(
        {name: it.source for choice in choices for name, it in choice.items() if uses_it(it)}, warnings
    )
    return [
        {name: replace(it, importance=rows.get(name)) if uses_it(it) else it for name, it in choice.items()}
        for choice in choices
    ]


def _is_new_nvfp4(tensor: PlannedTensor) -> bool:
    return tensor.type == types.NVFP4 and not tensor.copied


def _scaled_weights(draft: Draft, choices: list[Choice]) -> Choice:
    architecture = architecture_of(draft.metadata)
    fresh = {name: it for choice in choices for name, it in choice.items() if _is_new_nvfp4(it)}
    is_llama_cpp = f"{architecture}.block_count" in draft.metadata
    return {name: it for name, it in fresh.items() if is_llama_cpp and applies_scale(architecture, name)}


def _with_divisors(choices: list[Choice], scales: Mapping[str, tuple[float, ...]]) -> list[Choice]:
    return [
        {name: replace(it, divisors=scales.get(name)) if _is_new_nvfp4(it) else it for name, it in choice.items()}
        for choice in choices
    ]
