"""Convert a checkpoint: load it, make its drafts, and hand them to the shared pipeline. This is `hf2gguf`."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, overload

from gguf_tools.common.errors import Error
from gguf_tools.options import PathLike, files_named
from gguf_tools.options.declaration import parse_options
from gguf_tools.pipeline import Inputs, produce
from gguf_tools.planning.order import order_of
from gguf_tools.runtimes.targets import Target, target_named
from gguf_tools.storage.targets import fill_folder, fill_template, names_folder
from gguf_tools.workers.threads import usable_cores
from gguf_tools.writing.report import Report

from .checkpoint.folder import LocalFolder
from .checkpoint.members import model_files
from .drafts.listing import NamedDraft, drafts_of
from .loading import Checkpoint, load
from .options import ConvertOptions
from .preflight import check_plans, check_request, check_types_file, is_worth_a_rehearsal

log = logging.getLogger(__name__)

_REQUESTS_AT_ONCE = 8  # a thread that waits for the network needs no core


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

    A list of types gives a file and a report for each. `output` may hold `{ftype}` or be a folder; by default the file
    is named after the model. The other keywords are the flags of `hf2gguf`. `progress` is called with the bytes
    written and the total, and `layer_progress` with the layers calibrated and their number.

    Raises `Error` if the input is refused or the writing fails. An earlier output is then left as it was.
    """
    started = time.perf_counter()
    parsed = parse_options(ConvertOptions, options)
    targets = _targets(outtype, parsed)
    check_request(output, targets, parsed)
    if parsed.scheduler:  # the workers do not have this machine's download cache
        parsed = parsed.replace(remote=True)
    checkpoint = load(source, parsed)
    if parsed.remote and not checkpoint.folder.is_local and not parsed.threads and not parsed.calibrate:
        parsed = parsed.replace(threads=max(usable_cores(), _REQUESTS_AT_ONCE))

    if is_worth_a_rehearsal(checkpoint, output, len(targets), parsed):
        _rehearse(source, output, targets, parsed)
    drafts = drafts_of(checkpoint, parsed)
    inputs = Inputs(os.fspath(source), [*model_files(checkpoint.folder), *files_named(parsed)], started)
    if parsed.runs_the_model:
        check_plans([(named, _namer(output, checkpoint, named)) for named in drafts], targets, inputs.paths, parsed)

    with ExitStack() as stack:
        orders = []
        for named in drafts:
            path_for = _namer(output, checkpoint, named)
            if parsed.runs_the_model and named.model:
                from .calibrating.conversion import calibrated_order

                order = stack.enter_context(calibrated_order(named.model, named.draft, targets, parsed, path_for))
            else:
                order = order_of(named.draft, targets, parsed, path_for)
            orders.append(order)
        if parsed.has_budget:  # only now is the type known that may be in the file's name
            check_types_file(orders[0].plans()[0].path, inputs.paths)
        reports = produce(orders, inputs, parsed)
    if parsed.has_budget and not parsed.dry_run:
        from .calibrating.conversion import with_types_file

        reports[0] = with_types_file(reports[0], orders[0])
    return reports if isinstance(outtype, list) else reports[0]


def _targets(outtype: str | list[str], options: ConvertOptions) -> Sequence[Target | None]:
    """None stands for `auto`."""
    names = [outtype] if isinstance(outtype, str) else outtype or ["auto"]
    targets = [None if name.lower() == "auto" else target_named(name, mix=options.mix) for name in names]
    if options.has_budget and (targets != [None] or (options.target_size and options.target_bpw)):
        raise Error("--target-size and --target-bpw pick the types themselves. Give one of them, and no --outtype.")
    return targets


def _rehearse(
    source: PathLike, output: PathLike | None, targets: Sequence[Target | None], options: ConvertOptions
) -> None:
    """Plan the conversion of a Hub model from the headers of its weights, so that a refusal costs no download."""
    try:
        checkpoint = load(source, options.replace(remote=True))
        drafts = drafts_of(checkpoint, options)
    except Error as error:  # not every model can be streamed; a real fault is found again after the download
        log.info("The plan cannot be checked before the download: %s", error)
        return
    inputs = [*model_files(checkpoint.folder), *files_named(options)]
    check_plans([(named, _namer(output, checkpoint, named)) for named in drafts], targets, inputs, options)


def _namer(output: PathLike | None, checkpoint: Checkpoint, named: NamedDraft) -> Callable[[str | None], Path]:
    """The function from the name of a type to the path of the draft's file."""

    def path_for(label: str | None) -> Path:
        if output is not None and not names_folder(output):
            return fill_template(Path(output), label or "vocab")
        given = checkpoint.given_folder
        home = given.path if type(given) is LocalFolder else Path()  # never the Hub's cache
        folder = fill_folder(Path(output), label or "vocab") if output else home
        return folder / named.file_name(label or "vocab")

    return path_for
