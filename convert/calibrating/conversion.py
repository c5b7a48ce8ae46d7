"""hf2gguf with --calibrate, --target-size or --target-bpw."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from gguf_tools.common.errors import Error
from gguf_tools.common.sizes import byte_count
from gguf_tools.container.parts import whole_path
from gguf_tools.container.types import GgmlType
from gguf_tools.pipeline import Order, choose, produce
from gguf_tools.planning.choose_types import Draft
from gguf_tools.storage.inputs import Scratch
from gguf_tools.storage.outputs import write_text
from gguf_tools.writing.report import Report

from ..loading import MappedModel
from ..options import ConvertOptions
from .budget import allocate, options_for
from .feedback import with_feedback
from .prepared import Prepared, prepare

_DEFAULT_CHUNKS = 64


def produce_calibrated(model: MappedModel, draft: Draft, order: Order, options: ConvertOptions) -> list[Report]:
    text, has_budget = options.get("calibrate"), bool(options.get("target_size") or options.get("target_bpw"))
    if has_budget and (
        any(order.targets) or len(order.targets) > 1 or (options.get("target_size") and options.get("target_bpw"))
    ):
        raise Error("--target-size and --target-bpw pick the types themselves. Give one of them, and no --outtype.")
    if text and options.get("scheduler"):
        raise Error("--calibrate runs on one machine. Leave out --scheduler.")
    chunks = options.get("chunks") or _DEFAULT_CHUNKS
    prepared = prepare(
        model, text, options.get("device", "auto"), options.get("context"), chunks, options.get("threads")
    )
    picked = _within_budget(model, draft, order, options, prepared) if has_budget else {}
    patterns = {f"^{re.escape(name)}$": kind.name.lower() for name, kind in picked.items()}
    if picked:
        order = replace(order, options=order.options | {"tensor_types": patterns, "tensor_type_file": None})

    choices = choose(draft, order, has_importance=bool(text))
    if text and not any(
        tensor.type.block > 1 and not tensor.copied for choice in choices for tensor in choice.values()
    ):
        raise Error(
            "--calibrate has nothing to quantize. Give a quantized --outtype, and --requantize for packed weights."
        )
    with Scratch(order.path_for(None).parent) as scratch:
        refine = partial(with_feedback, prepared=prepared, scratch=scratch, progress=options.get("layer_progress"))
        reports = produce(draft, order, choices, refine if text else None)
    if picked and not options.get("dry_run"):
        listing = whole_path(Path(reports[0].output)).with_suffix(".types.txt")
        write_text(listing, "".join(f"{pattern}={kind}\n" for pattern, kind in patterns.items()))
        return [reports[0].model_copy(update={"tensor_type_file": str(listing)})]
    return reports


def _within_budget(
    model: MappedModel, draft: Draft, order: Order, options: ConvertOptions, prepared: Prepared
) -> dict[str, GgmlType]:
    """Weights that another option gives a type keep it."""
    (named,) = choose(draft, order)
    (report,) = produce(draft, replace(order, options=order.options | {"dry_run": True}), [named])
    is_left = {"output.weight"} if options.get("leave_output_tensor") else set()
    unnamed = draft.weights.keys() - named.keys() - is_left
    free = {it.name: it for it in draft.tensors if it.name in unnamed and draft.weights[it.name].follows_type}
    free_bytes = sum(tensor.size for tensor in free.values())
    if size := options.get("target_size"):
        # A little is held back for the keys of an importance matrix, and for the padding and headers of parts.
        fixed, budget = report.size_bytes - free_bytes + 512, byte_count(size)
    else:
        fixed = sum(tensor.size_bytes for tensor in report.tensors) - free_bytes
        budget = int((options.get("target_bpw") or 0) * report.parameters / 8)
    feedback = bool(options.get("calibrate"))
    defaults = {name: tensor.type for name, tensor in free.items()}
    priced = options_for(
        defaults, model.tensors, prepared, weighted=feedback or bool(options.get("imatrix")), feedback=feedback
    )
    return allocate(priced, fixed, budget) | {name: tensor.type for name, tensor in named.items()}
