"""The library side of hf2gguf."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from gguf_tools.codecs import encodable_type
from gguf_tools.executor import Progress, write_plan
from gguf_tools.output import check_target, fill_template, names_folder
from gguf_tools.report import Report, report_of

from .checkpoint.adapter import with_base
from .checkpoint.folder import LocalFolder, open_folder
from .metadata import Override, file_name, read_override
from .planning import map_model, plan_model
from .tensor_types import Wishes


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    outtype: str = "auto",
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    requantize: bool = False,
    fp8_as_q8: bool = False,
    prec_a4: Mapping[str, bool] | None = None,
    model_name: str | None = None,
    metadata: str | os.PathLike[str] | None = None,
    vocab_only: bool = False,
    pre_tokenizer: str | None = None,
    drop_extra_tokens: bool = False,
    threads: int | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Convert a checkpoint, given as a folder or a Hub id, to a GGUF file. Raises `Error` if it cannot.

    The arguments are the options of `hf2gguf`. `progress` is called with the bytes written and the total.
    """
    started = time.perf_counter()
    wishes = Wishes(None if outtype.lower() == "auto" else encodable_type(outtype), requantize, fp8_as_q8)
    override = read_override(Path(metadata)) if metadata else Override()
    override.name = model_name or override.name
    given = open_folder(source, revision)
    folder = with_base(given, base)
    model = map_model(
        folder, override, vocab_only=vocab_only, pre_tokenizer=pre_tokenizer, drop_extra_tokens=drop_extra_tokens
    )
    plan = plan_model(model, wishes, prec_a4 or {})

    label = plan.file_type.name if plan.file_type else "vocab"
    if output is None or names_folder(output):
        home = given.path if type(given) is LocalFolder else Path()
        target = Path(output or home) / file_name(model.about, label, vocab_only=vocab_only)
    else:
        target = fill_template(Path(output), label)
    check_target(target, [*folder.opened, *([Path(metadata)] if metadata else [])])
    if not dry_run:
        write_plan(plan, target, threads, progress)
    return report_of(plan, os.fspath(source), target, dry_run=dry_run, seconds=time.perf_counter() - started)
