"""The part of `gguf-requant` that runs the model. `gguf_tools.requant` imports it by name, and only when it must."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from gguf_tools.container.parts import GgufModel
from gguf_tools.options import RequantOptions
from gguf_tools.options.declaration import declarations
from gguf_tools.pipeline import Inputs, produce
from gguf_tools.planning.draft import Draft
from gguf_tools.planning.order import in_place_of_calibration, order_of
from gguf_tools.runtimes.targets import Target
from gguf_tools.storage.saved_work import SavedWork
from gguf_tools.writing.report import Report

from .calibrating.conversion import calibrated_order, with_types_file
from .options import ConvertOptions
from .preflight import check_calibrated_orders, check_running, check_types_file
from .rebuilding.model import rebuilt_model


def produce_calibrated(
    file: GgufModel,
    draft: Draft,
    targets: Sequence[Target | None],
    path_for: Callable[[str | None], Path],
    inputs: Inputs,
    requested: RequantOptions,
    saved: SavedWork | None,
) -> list[Report]:
    """Write the draft of a GGUF file with error feedback, or within a budget, or both. Raises `Error` if it cannot."""
    shared = {each.name for each in declarations(ConvertOptions)} & vars(requested).keys()
    options = ConvertOptions(**{name: getattr(requested, name) for name in shared})
    check_running(options)
    planned = order_of(draft, targets, options, path_for, in_place_of_calibration(options))
    check_calibrated_orders([planned], inputs.paths, options)
    model = rebuilt_model(file)
    draft = replace(draft, warnings=[*draft.warnings, *model.warnings])
    with calibrated_order(model, draft, targets, options, path_for, saved) as order:
        if options.has_budget:  # only now is the type known that may be in the file's name
            check_types_file(order.plans()[0].path, inputs.paths)
        reports = produce([order], inputs, options, saved)
    if options.has_budget and not options.dry_run:
        reports[0] = with_types_file(reports[0], order)
    return reports
