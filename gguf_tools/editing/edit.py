"""Plan an edit of a GGUF file from the options."""

import time
from pathlib import Path
from typing import Unpack

from ..checking.gate import gated
from ..common.errors import NothingToDo
from ..container.parts import read_model, whole_path, with_its_other_parts
from ..options import EditOptions, PathLike, files_named
from ..options.declaration import parse_options
from ..options.keywords import EditKeywords
from ..options.validation import validated_options
from ..planning.build_plan import build_plan
from ..planning.edit_keys import with_pre_tokenizer
from ..planning.model_spec import ModelSpec
from ..planning.plan import PlannedModel, kept
from ..planning.split_plan import split_plan
from ..storage.renaming import recover
from ..storage.targets import check_is_no_type, names_folder, real_path
from ..tensors.from_gguf import sources_of
from ..writing.report import Report, report_of
from .modelfile import plan_modelfile, with_modelfile
from .rewriting import rewrite

_TENSORS_IN_A_PART = 128  # llama-gguf-split's default


@validated_options(EditOptions)
def edit(source: PathLike, output: PathLike | None = None, **options: Unpack[EditKeywords]) -> Report:
    """Change the metadata of the GGUF file `source`, or split or merge it, and return a report of the result.

    With no `output`, the file is replaced; `modelfile` alone leaves it as it is. The keywords are the flags of
    `gguf-edit`. `progress` is called with the bytes written and the total.

    Raises `Error` if the result has a fault that the source lacks, a file is in the way, or the writing fails.
    Nothing is then changed.
    """
    started = time.perf_counter()
    parsed = parse_options(EditOptions, options)
    changes_the_file = parsed.keys.changes_keys or parsed.pre_tokenizer or parsed.changes_parts
    if not (changes_the_file or output or parsed.ollama.modelfile):
        raise NothingToDo("Nothing to do. Give keys or tags to change, a split, --merge or --modelfile.")
    splitting, run = parsed.splitting, parsed.run
    if parsed.split and not (splitting.split_max_size or splitting.split_max_tensors):
        splitting = splitting.replace(split_max_tensors=_TENSORS_IN_A_PART)
    check_is_no_type(output)
    given = Path(source)
    result = None if run.dry_run else recover(with_its_other_parts(given))
    if result and not given.exists():  # a killed run had already moved the model there
        given = result
        if output is not None and real_path(_path_in(output, whole_path(result))) == real_path(whole_path(result)):
            output = None
    model = read_model(given)
    own_path = whole_path(model.paths[0]) if len(model.parts) > 1 else model.paths[0]
    path = own_path if output is None else _path_in(output, own_path)
    # A hard link is a file of its own here, since a rename would part it from the input.
    names_the_input = real_path(path) in map(real_path, [own_path, *model.paths])
    is_in_place = output is None or (names_the_input and not parsed.changes_parts)
    if is_in_place:
        path = own_path

    spec = ModelSpec(
        with_pre_tokenizer(model.metadata, parsed.pre_tokenizer),
        [kept(name, tensor) for name, tensor in sources_of(*model.parts).items()],
        weights={},
        version=model.parts[0].header.version,
        part_of=None if parsed.changes_parts else model.part_of,
    )
    plan = build_plan(spec, None, {}, {}, parsed.keys)
    planned, modelfile = PlannedModel(plan, split_plan(plan, path, splitting, spec.part_of), path), None
    if parsed.ollama.modelfile:
        modelfile = plan_modelfile(
            planned, parsed.ollama, [*model.paths, *files_named(parsed)], overwrite=run.overwrite
        )
    if modelfile and is_in_place and not changes_the_file:
        checked = gated(planned, model.metadata, model, keeps_faults=True)
        report = report_of(checked, str(source), dry_run=run.dry_run, seconds=time.perf_counter() - started)
        return with_modelfile(report.model_copy(update={"files": []}), modelfile)
    written = rewrite(
        model,
        planned,
        files_named(parsed),
        run,
        is_replaced=is_in_place or parsed.delete_splits,
        is_named=not (output is None or is_in_place or names_folder(output)),
    )
    seconds, removed = time.perf_counter() - started, written.replacement.obsolete
    report = report_of(written, str(source), dry_run=run.dry_run, seconds=seconds, removed=removed)
    return with_modelfile(report, modelfile) if modelfile else report


def _path_in(output: PathLike, usual: Path) -> Path:
    return Path(output, usual.name) if names_folder(output) else Path(output)
