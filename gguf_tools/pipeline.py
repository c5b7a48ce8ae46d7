"""The steps that every command which writes a model shares: from orders to plans, files and reports."""

import logging
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from .common.errors import Error
from .common.steps import log_step
from .container.parts import PART_NAME
from .options import PathLike, RunOptions, WorkerOptions
from .planning.order import Order, PlannedModel, measured_plans
from .storage.held import HELD
from .storage.renaming import Replacement
from .storage.saved_work import SavedWork, discard_saved_work
from .storage.targets import check_space, check_target, check_writable, explained, is_among, real_path
from .workers.cluster import on_cluster
from .workers.threads import Runner, on_threads
from .writing.ledger import remembering
from .writing.report import Report, report_of
from .writing.write_plan import write_plans

log = logging.getLogger(__name__)


class NothingToDo(Error):
    """No option asks for a change. For a command, that is wrong usage."""


@dataclass(frozen=True)
class Inputs:
    """What a command was started on."""

    label: str  # the source as the user gave it
    paths: Sequence[Path]  # the files that no output may replace
    started: float  # by `time.perf_counter`
    outputs: Sequence[PathLike | None] = ()  # as the user gave them; None stands for the usual name


def produce(
    orders: Sequence[Order], inputs: Inputs, options: RunOptions, saved: SavedWork | None = None
) -> list[Report]:
    """Write the files of all orders from one read of the source, and return a report for each target, in order.

    Raises `Error` if it cannot. No output is replaced until all are complete. With `saved`, finished work
    is recorded there, and what it holds already is not done again.
    """
    # First without reading a weight, so that a refusal does not wait for a pass over them.
    models = check_orders(orders, inputs.paths, options)
    if not options.dry_run:
        if saved:
            for model in models:  # so that a second run is refused before it has done any work
                saved.folder_beside(next(iter(model.parts)))
        with _workers(options) as run:
            if any(order.needs_a_pass(on_cluster=bool(options.scheduler)) for order in orders):
                log_step("Reading the weights for global scales or calibration")
                measure = remembering(run, saved.folder) if saved else run
                models = measured_plans(orders, measure)
            log_step("Writing %s", ", ".join(str(next(iter(model.parts))) for model in models))
            parts, obsolete = [model.parts for model in models], obsolete_files(models, inputs.paths)
            write_plans(parts, run, options.progress, Replacement(obsolete), saved)
        if not saved:
            discard_saved_work(path for model in models for path in model.parts)
    HELD.clear()
    seconds = time.perf_counter() - inputs.started
    return [report_of(model, inputs.label, dry_run=options.dry_run, seconds=seconds) for model in models]


def check_orders(
    orders: Sequence[Order], inputs: Sequence[Path], options: RunOptions, *, sizes_are_final: bool = True
) -> list[PlannedModel]:
    """Plan every output without reading a weight. Raises `Error` if one cannot be planned, or could not be written."""
    models = [model for order in orders for model in order.plans()]
    check_distinct([model.path for model in models])
    sizes = {path: part.size for model in models for path, part in model.parts.items()}
    check_distinct(list(sizes))
    for path in sizes:
        check_target(path, inputs)
    if not options.dry_run:
        for model in models:
            check_writable(next(iter(model.parts)))
        if sizes_are_final:
            check_space(sizes, resuming=options.resume)
    return models


def check_distinct(paths: Sequence[Path]) -> None:
    """Raise `Error` if two outputs would be the same file."""
    if len(set(map(real_path, paths))) < len(paths):
        raise Error("Several types would go to one file. Put {ftype} in the output's name, and name each type once.")


def check_workers(options: WorkerOptions) -> None:
    """Raise `Error` if the jobs would have nowhere to run."""
    with _workers(options):
        pass


def obsolete_files(models: Sequence[PlannedModel], inputs: Sequence[Path]) -> list[Path]:
    """What earlier runs wrote under the same names, whole or split in another way. It is never an input."""
    written = {real_path(path) for model in models for path in model.parts}
    found = []
    for model in models:
        stem = model.path.name.removesuffix(".gguf")
        with explained(model.path):
            for path in sorted(model.path.parent.glob("*")):
                part = PART_NAME.fullmatch(path.name)
                has_its_name = path.name == model.path.name or (part is not None and part[1] == stem)
                if has_its_name and path.is_file() and real_path(path) not in written and not is_among(path, inputs):
                    log.info("%s is left from an earlier output, and will be removed", path)
                    found.append(path)
    return found


def _workers(options: WorkerOptions) -> AbstractContextManager[Runner]:
    return on_cluster(options.scheduler) if options.scheduler else nullcontext(on_threads(options.threads))
