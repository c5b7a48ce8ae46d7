"""Convert a checkpoint: load it, make its drafts, and hand them to the shared pipeline. This is `hf2gguf`."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, overload

from gguf_tools.common.errors import Error
from gguf_tools.options import PathLike, files_named
from gguf_tools.options.declaration import parse_options
from gguf_tools.pipeline import Inputs, produce
from gguf_tools.runtimes.targets import Target
from gguf_tools.workers.threads import usable_cores
from gguf_tools.writing.report import Report
from gguf_tools.writing.resuming import resuming

from .checkpoint.members import versions_of
from .drafts.outputs import outputs_of, targets_named
from .loading import load, with_target
from .options import ConvertOptions
from .preflight import check_plans, check_request, check_types_file, is_worth_a_rehearsal

log = logging.getLogger(__name__)

_REQUESTS_AT_ONCE = 8  # a thread that waits for the network needs no core


@overload
def convert(
    source: PathLike,
    output: PathLike | None = None,
    *,
    outtype: str | list[str] = "auto",
    with_mmproj: Literal[True],
    **options: Any,
) -> list[Report]: ...
@overload
def convert(source: PathLike, output: PathLike | None = None, *, outtype: str = "auto", **options: Any) -> Report: ...
@overload
def convert(
    source: PathLike, output: PathLike | None = None, *, outtype: list[str], **options: Any
) -> list[Report]: ...
def convert(
    source: PathLike, output: PathLike | None = None, *, outtype: str | list[str] = "auto", **options: Any
) -> Report | list[Report]:
    """Convert the checkpoint `source`, a folder or a Hub id, to a GGUF file, and return a report of it.

    A list of types gives a file and a report for each. `with_mmproj` gives a list too, with the projector last.
    `output` may hold `{ftype}` or be a folder; by default the file is named after the model. The other keywords are
    the flags of `hf2gguf`. `progress` is called with the bytes written and the total, and `layer_progress` with the
    layers calibrated and their number.

    Raises `Error` if the input is refused or the writing fails. An earlier output is then left as it was.
    """
    started = time.perf_counter()
    parsed = parse_options(ConvertOptions, options)
    targets = _targets(outtype, parsed)
    check_request(output, targets, parsed)
    if parsed.scheduler:  # the workers do not have this machine's download cache
        parsed = parsed.replace(remote=True)
    checkpoint = with_target(load(source, parsed), parsed.target_model_dir)
    if parsed.dry_run and not parsed.runs_the_model and not checkpoint.weights_folder.is_local:
        checkpoint.folder.is_only_planned = checkpoint.weights_folder.is_only_planned = True
    if parsed.remote and not checkpoint.folder.is_local and not parsed.threads and not parsed.calibrate:
        parsed = parsed.replace(threads=max(usable_cores(), _REQUESTS_AT_ONCE))

    if is_worth_a_rehearsal(checkpoint, output, targets, parsed):
        _rehearse(source, output, targets, parsed)
    outputs = outputs_of(checkpoint, output, targets, parsed)
    inputs = Inputs(os.fspath(source), [*checkpoint.files, *files_named(parsed)], started)
    if parsed.runs_the_model:
        check_plans(outputs, inputs.paths, parsed)

    with ExitStack() as stack:
        first = outputs[0].path_for(targets[0].name if targets[0] else None)
        types = [target and target.name for target in targets]
        saved = stack.enter_context(resuming(first, partial(versions_of, checkpoint.folder), types, parsed))
        orders = []
        for each in outputs:
            named = each.named
            if parsed.runs_the_model and named.model:
                from .calibrating.conversion import calibrated_order

                calibrating = calibrated_order(named.model, named.draft, targets, parsed, each.path_for, saved)
                order = stack.enter_context(calibrating)
            else:
                order = each.order()
            orders.append(order)
        if parsed.has_budget:  # only now is the type known that may be in the file's name
            check_types_file(orders[0].plans()[0].path, inputs.paths)
        reports = produce(orders, inputs, parsed, saved)
    if parsed.has_budget and not parsed.dry_run:
        from .calibrating.conversion import with_types_file

        reports[0] = with_types_file(reports[0], orders[0])
    return reports if isinstance(outtype, list) or parsed.with_mmproj else reports[0]


def _targets(outtype: str | list[str], options: ConvertOptions) -> Sequence[Target | None]:
    """None stands for `auto`."""
    targets = targets_named([outtype] if isinstance(outtype, str) else outtype, mix=options.mix)
    if options.has_budget and (targets != [None] or (options.target_size and options.target_bpw)):
        raise Error("--target-size and --target-bpw pick the types themselves. Give one of them, and no --outtype.")
    return targets


def _rehearse(
    source: PathLike, output: PathLike | None, targets: Sequence[Target | None], options: ConvertOptions
) -> None:
    """Plan the conversion of a Hub model from the headers of its weights, so that a refusal costs no download."""
    try:
        checkpoint = with_target(load(source, options.replace(remote=True)), options.target_model_dir)
        outputs = outputs_of(checkpoint, output, targets, options)
    except Error as error:  # not every model can be streamed; a real fault is found again after the download
        log.info("The plan cannot be checked before the download: %s", error)
        return
    check_plans(outputs, [*checkpoint.files, *files_named(options)], options)
