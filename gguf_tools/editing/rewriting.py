"""Write a model's tensors under new headers, once those have passed gguf-check's tests."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..checking.check import faults_in_header
from ..common.errors import raise_all
from ..common.steps import log_step
from ..container.parts import GgufModel
from ..container.reader import GgufFile
from ..options import CopyOptions
from ..pipeline import obsolete_files
from ..planning.order import PlannedModel
from ..planning.plan import Plan
from ..storage.held import HELD
from ..storage.renaming import Replacement
from ..storage.targets import check_target, check_writable, is_among
from ..workers.threads import on_threads
from ..writing.write_plan import write_plans


def rewrite(
    model: GgufModel, planned: PlannedModel, other_inputs: Sequence[Path], options: CopyOptions, *, is_replaced: bool
) -> PlannedModel:
    """Write `planned`, whose tensors are those of `model`. Gives it back, with a warning for each fault that stays.

    If the model `is_replaced`, its files go once the new ones are complete, and a part that does not change is left
    alone. Raises `Error` if the new header has a fault that the old one lacks, or the writing fails.
    """
    first = model.parts[0]
    result = GgufModel([replace(first, header=part.header) for part in planned.parts.values()])
    known, faults = faults_in_header(model), faults_in_header(result)
    new_faults = [f"The edit is refused, and nothing was changed. {fault}" for fault in faults if fault not in known]
    raise_all("The edited file", new_faults)

    protected = [*other_inputs, *([] if is_replaced else model.paths)]
    changed = {path: part for path, part in planned.parts.items() if not _is_there(path, part, model)}
    for path in planned.parts:
        check_target(path, protected)
    if not options.dry_run:
        obsolete = obsolete_files([planned], protected)
        if is_replaced:
            obsolete += [path for path in model.paths if not is_among(path, [*planned.parts, *obsolete])]
        if changed:
            check_writable(next(iter(changed)))
            log_step("Writing %s", next(iter(changed)))
            write_plans([changed], on_threads(options.threads), options.progress, Replacement(obsolete))
            HELD.clear()
    return replace(planned, plan=replace(planned.plan, warnings=list(dict.fromkeys(planned.plan.warnings + faults))))


def _is_there(path: Path, part: Plan, model: GgufModel) -> bool:
    def is_it(old: GgufFile) -> bool:
        return is_among(path, [old.file.path]) and old.header.encode() == part.encoded_header

    return any(map(is_it, model.parts))
