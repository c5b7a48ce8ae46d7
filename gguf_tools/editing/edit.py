"""Plan an edit of a GGUF file from the options."""

import time
from pathlib import Path
from typing import Any

from ..container.parts import read_model, whole_path
from ..options import EditOptions, PathLike, files_named
from ..options.declaration import parse_options
from ..pipeline import NothingToDo
from ..planning.build_plan import build_plan
from ..planning.draft import Draft
from ..planning.edit_keys import with_pre_tokenizer
from ..planning.order import PlannedModel
from ..planning.plan import kept
from ..planning.split_plan import split_plan
from ..storage.targets import is_among, names_folder, real_path
from ..tensors.from_gguf import sources_of
from ..writing.report import Report, report_of
from .rewriting import rewrite

_TENSORS_IN_A_PART = 128  # llama-gguf-split's default


def edit(source: PathLike, output: PathLike | None = None, **options: Any) -> Report:
    """Change the metadata of the GGUF file `source`, or split or merge it, and return a report of the result.

    With no `output`, the file is replaced. The keywords are the flags of `gguf-edit`. `progress` is called with the
    bytes written and the total.

    Raises `Error` if the result has a fault that the source lacks, or the writing fails. Nothing is then changed.
    """
    started = time.perf_counter()
    parsed = parse_options(EditOptions, options)
    if not (parsed.changes_keys or parsed.pre_tokenizer or parsed.changes_parts or output):
        raise NothingToDo("Nothing to do. Give keys or tags to change, a split, or --merge.")
    if parsed.split and not (parsed.split_max_size or parsed.split_max_tensors):
        parsed = parsed.replace(split_max_tensors=_TENSORS_IN_A_PART)
    model = read_model(Path(source))
    own_path = whole_path(model.paths[0]) if len(model.parts) > 1 else model.paths[0]
    path = own_path if output is None else Path(output, own_path.name) if names_folder(output) else Path(output)
    names_the_input = is_among(path, model.paths) or real_path(path) == real_path(own_path)
    is_in_place = output is None or (names_the_input and not parsed.changes_parts)
    if is_in_place:
        path = own_path

    warnings: list[str] = []
    draft = Draft(
        with_pre_tokenizer(model.metadata, parsed.pre_tokenizer, warnings),
        [kept(name, tensor) for name, tensor in sources_of(*model.parts).items()],
        weights={},
        warnings=warnings,
        version=model.parts[0].header.version,
        part_of=None if parsed.changes_parts else model.part_of,
    )
    plan = build_plan(draft, None, {}, {}, parsed)
    planned = PlannedModel(plan, split_plan(plan, path, parsed, draft.part_of), path)
    planned = rewrite(model, planned, files_named(parsed), parsed, is_replaced=is_in_place or parsed.delete_splits)
    return report_of(planned, str(source), dry_run=parsed.dry_run, seconds=time.perf_counter() - started)
