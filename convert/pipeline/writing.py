"""Carry the plans out, on threads or on a cluster, and report what was done."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from gguf_tools.common.records import readable, warning_fields
from gguf_tools.common.steps import log_step
from gguf_tools.container.parts import read_model
from gguf_tools.editing.modelfile import Modelfile, with_modelfile
from gguf_tools.options import RunOptions
from gguf_tools.storage.range_cache import RANGE_CACHE
from gguf_tools.storage.saved_work import SavedWork, discard_saved_work
from gguf_tools.workers.cluster import on_cluster
from gguf_tools.workers.threads import Runner, on_threads, usable_cores
from gguf_tools.writing.replacing import CheckedModel, joined
from gguf_tools.writing.report import Report, report_of
from gguf_tools.writing.resuming import resuming
from gguf_tools.writing.write_plan import write_plans

from ..opening.source import ModelSource, OpenedModel
from .map_file import has_map_file, map_path, write_map_file
from .modules import mapped_model, modules_by_weight
from .request import Request
from .type_choice import TypeChoice
from .types_file import write_types_file

_REQUESTS_AT_ONCE = 8  # a thread that waits for the network needs no core


def resuming_request(
    source: ModelSource, model: OpenedModel, request: Request
) -> AbstractContextManager[SavedWork | None]:
    """The saved work of this request, or None without `--resume`."""
    first = request.outputs[0]
    path = model.path_of(first, first.target.name if first.target else None)
    return resuming(path, source.versions, request.outputs, request.run, request.reading, request.calibration)


@contextlib.contextmanager
def workers_for(
    source: ModelSource, plans: Sequence[CheckedModel], request: Request, saved: SavedWork | None
) -> Iterator[Runner]:
    """What runs the jobs. Raises `Error` first if another run with `--resume` is writing one of these files."""
    run = request.run
    if saved:
        for planned in plans:
            saved.folder_beside(next(iter(planned.parts)))
    if run.scheduler:
        with on_cluster(run.scheduler) as workers:
            yield workers
    elif source.is_streamed and not request.calibration.calibrate:
        yield on_threads(run.threads or max(usable_cores(), _REQUESTS_AT_ONCE))
    else:
        yield on_threads(run.threads)


def write(plans: Sequence[CheckedModel], workers: Runner, run: RunOptions, saved: SavedWork | None) -> None:
    """Write all files from one read of the source, and only then put them in place. Raises `Error` if it cannot."""
    log_step("Writing %s", ", ".join(str(next(iter(planned.parts))) for planned in plans))
    replacement = joined([planned.replacement for planned in plans])
    write_plans([planned.parts for planned in plans], workers, run.progress, replacement, saved, run.threads)
    if not saved:
        discard_saved_work(path for planned in plans for path in planned.parts)


def reports_of(
    plans: Sequence[CheckedModel],
    choices: Sequence[TypeChoice],
    modelfiles: Sequence[Modelfile | None],
    request: Request,
    seconds: float,
) -> list[Report]:
    """A report for each output. Any Modelfile, and the types that a budget picked, are written beside it."""
    RANGE_CACHE.clear()
    label, dry_run, reports = os.fspath(request.location), request.run.dry_run, []
    for planned, choice, modelfile in zip(plans, choices, modelfiles, strict=True):
        report = report_of(planned, label, dry_run=dry_run, seconds=seconds, removed=planned.replacement.obsolete)
        if choice.output.types.has_budget and choice.tensors and not dry_run:
            kinds = {name: choice.tensors[name].type for name in (*choice.output.assigned, *choice.tensors)}
            report = report.model_copy(update={"tensor_type_file": str(write_types_file(planned.path, kinds))})
            if has_map_file(choice.output.types):
                report = _with_map_file(report, planned, choice, request)
        reports.append(with_modelfile(report, modelfile) if modelfile else report)
    return reports


def _with_map_file(report: Report, planned: CheckedModel, choice: TypeChoice, request: Request) -> Report:
    model = choice.model
    mapped = mapped_model(model, None if model.mapped else read_model(Path(request.location)))
    assert mapped
    if obstacle := write_map_file(planned.path, planned.plan, modules_by_weight(mapped)):
        return report.model_copy(update=warning_fields([*report.diagnostics, obstacle]))
    return report.model_copy(update={"quantized_layers_file": readable(str(map_path(planned.path)))})
