"""The steps that every command which writes a model shares: from orders to plans, files and reports."""

import logging
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from .common.errors import Error
from .container.parts import whole_path
from .options import RunOptions, WorkerOptions
from .planning.order import Order, PlannedModel
from .storage.outputs import check_target
from .workers.cluster import on_cluster
from .workers.threads import Runner, on_threads
from .writing.report import Report, report_of
from .writing.write_plan import write_plans

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """What a command was started on."""

    label: str  # the source as the user gave it
    paths: Sequence[Path]  # the files that no output may replace
    started: float  # by `time.perf_counter`


def produce(orders: Sequence[Order], inputs: Inputs, options: RunOptions) -> list[Report]:
    """Write the files of all orders from one read of the source, and return a report for each target, in order.

    Raises `Error` if it cannot. No output is replaced until all are complete.
    """
    # First without reading a weight, so that a refusal does not wait for a pass over them.
    models = [model for order in orders for model in order.plans()]
    _check_paths(models, inputs.paths)
    if not options.dry_run:
        with _workers(options) as run:
            if any(order.needs_weights for order in orders):
                log.info("Reading the weights for global scales or calibration")
                models = [model for order in orders for model in order.plans(run)]
            log.info("Writing %s", ", ".join(str(next(iter(model.parts))) for model in models))
            write_plans([model.parts for model in models], run, options.progress)
    seconds = time.perf_counter() - inputs.started
    return [report_of(model, inputs.label, dry_run=options.dry_run, seconds=seconds) for model in models]


def _check_paths(models: Sequence[PlannedModel], inputs: Sequence[Path]) -> None:
    if len({whole_path(next(iter(model.parts))) for model in models}) < len(models):
        raise Error("Several types would go to one file. Put {ftype} in the output's name, and name each type once.")
    for model in models:
        for path in model.parts:
            check_target(path, inputs)


def _workers(options: WorkerOptions) -> AbstractContextManager[Runner]:
    return on_cluster(options.scheduler) if options.scheduler else nullcontext(on_threads(options.threads))
