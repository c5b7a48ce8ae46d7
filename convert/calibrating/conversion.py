"""The order of a conversion that runs the model: with --calibrate, --target-size or --target-bpw."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gguf_tools.common.errors import Error
from gguf_tools.container.parts import whole_path
from gguf_tools.container.types import GgmlType
from gguf_tools.planning.draft import Draft
from gguf_tools.planning.low_bits import with_safer_types
from gguf_tools.planning.order import Order, order_of
from gguf_tools.runtimes.targets import Target
from gguf_tools.storage.outputs import write_text
from gguf_tools.storage.saved_work import SavedWork
from gguf_tools.tensors.names import OUTPUT
from gguf_tools.writing.report import Report

from ..drafts.mapped import MappedModel
from ..options import ConvertOptions
from .budget import allocate, options_for
from .feedback import with_feedback
from .prepared import Prepared, prepare
from .sensitivity import Sensitivity
from .workspace import Workspace

_DEFAULT_CHUNKS = 64
# Held back from a budget for the keys of an importance matrix, and for the padding and headers of parts.
_SPARE_BYTES = 512


@contextlib.contextmanager
def calibrated_order(
    model: MappedModel,
    draft: Draft,
    targets: Sequence[Target | None],
    options: ConvertOptions,
    path_for: Callable[[str | None], Path],
    saved: SavedWork | None,
) -> Iterator[Order]:
    """An order with its types picked for a budget, or its weights encoded with error feedback, or both.

    It is valid only inside the block, since calibrated blocks wait in a scratch file. With `saved` work, it goes on
    from where an earlier run stopped. Raises `Error` if the budget is too small, or if there is nothing to calibrate.
    """
    chunks = options.chunks or _DEFAULT_CHUNKS
    prepared = prepare(model, options.calibrate, options.device, options.context, chunks, options.threads)
    workspace = Workspace(path_for(None).parent, saved)
    if options.has_budget:
        picked = _within_budget(model, order_of(draft, targets, options, path_for), options, prepared, workspace)
        patterns = {f"^{re.escape(name)}$": kind for name, kind in picked.items()}
        options = options.replace(tensor_types=patterns, tensor_type_file=None)
    if not options.calibrate:
        yield order_of(draft, targets, options, path_for)
        return
    with workspace.scratch("feedback") as scratch:
        bookmark = workspace.bookmark("feedback")
        calibrate = partial(
            with_feedback, prepared=prepared, scratch=scratch, progress=options.layer_progress, bookmark=bookmark
        )
        order = order_of(draft, targets, options, path_for, calibrate)
        require_work(order)
        draft = replace(order.draft, warnings=list(order.draft.warnings))
        choices = [with_safer_types(choice, draft.warnings, prepared.sites) for choice in order.choices]
        yield replace(order, draft=draft, choices=choices)


def require_work(order: Order) -> None:
    """Raise `Error` if the order quantizes nothing, so that calibration could change nothing."""
    chosen = [tensor for choice in order.choices for tensor in choice.values()]
    if not any(tensor.type.block > 1 and not tensor.copied for tensor in chosen):
        raise Error(
            "--calibrate has nothing to quantize. Give a quantized --outtype, and --requantize for packed weights."
        )


def types_file_of(output: Path) -> Path:
    """Where the types that a budget picked for `output` are written."""
    return whole_path(output).with_suffix(".types.txt")


def with_types_file(report: Report, order: Order) -> Report:
    """Write the types that a budget picked beside the output, for `--tensor-type-file`, and name it in the report."""
    if not order.options.tensor_types:
        return report
    path = types_file_of(Path(report.output))
    lines = [f"{pattern}={kind.name.lower()}\n" for pattern, kind in order.options.tensor_types.items()]
    write_text(path, "".join(lines))
    return report.model_copy(update={"tensor_type_file": str(path)})


def _within_budget(
    model: MappedModel, order: Order, options: ConvertOptions, prepared: Prepared, workspace: Workspace
) -> dict[str, GgmlType]:
    """The type of each weight. `order` is what would be written with no budget; the types that it names are kept."""
    draft, (named,), (planned,) = order.draft, order.choices, order.plans()
    free = {
        name: draft.defaults[name]
        for name, weight in draft.weights.items()
        if weight.follows_type and name not in named and not (name == OUTPUT and options.leave_output_tensor)
    }
    if options.target_size:
        budget = options.target_size
        unbudgeted_bytes = sum(part.size for part in planned.parts.values()) + _SPARE_BYTES
    else:
        parameters = sum(tensor.weights for tensor in planned.plan.tensors if not tensor.is_scale)
        budget = int((options.target_bpw or 0) * parameters / 8)
        unbudgeted_bytes = sum(tensor.size for tensor in planned.plan.tensors)
    fixed_bytes = unbudgeted_bytes - sum(tensor.size for tensor in free.values())
    feedback = options.calibrate is not None
    defaults = {name: tensor.type for name, tensor in free.items()}
    weighted = feedback or bool(options.imatrix)
    with workspace.scratch("sensitivity") as scratch:
        sensitivity = Sensitivity(prepared.runner.device.sum_dtype, scratch)
        sensitivity.measure(prepared, workspace.bookmark("sensitivity"))
        priced = options_for(defaults, model.tensors, prepared, sensitivity, weighted=weighted, feedback=feedback)
    return allocate(priced, fixed_bytes, budget) | {name: tensor.type for name, tensor in named.items()}
