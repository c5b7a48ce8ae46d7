"""The library side of gguf-requant."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from .codecs import encodable_type
from .container.reader import read_gguf
from .errors import Error
from .executor import Progress, write_plan
from .output import check_target, fill_template, names_folder
from .report import Report, report_of
from .requant_plan import plan_requant

_TYPE_IN_NAME = re.compile(r"[-_.](b?f16|f32|fp16|[it]?q\d(_[a-z0-9]{1,3}){1,2}|(nv|mx)fp4|f8_e4m3)$", re.IGNORECASE)


def requantize(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    type: str | None = None,
    include: Sequence[str] = (),
    keep: Sequence[str] = (),
    keep_quantized: bool = False,
    prec_a4: Mapping[str, bool] | None = None,
    threads: int | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Write a copy of a GGUF file whose matmul weights are of `type`. Raises `Error` if it cannot.

    The arguments are the options of `gguf-requant`. `progress` is called with the bytes written and the total.
    """
    started = time.perf_counter()
    if type is None and not prec_a4:
        raise Error("Nothing to do. Give a type, or activation precision tags to change.")
    wanted = None if type is None else encodable_type(type)
    path = Path(source)
    plan = plan_requant(
        read_gguf(path),
        wanted,
        include=[include] if isinstance(include, str) else include,
        keep=[keep] if isinstance(keep, str) else keep,
        keep_quantized=keep_quantized,
        prec_a4=prec_a4 or {},
    )
    named = wanted or plan.file_type
    label = named.name if named else "GGUF"
    if output is None or names_folder(output):
        name = f"{_TYPE_IN_NAME.sub('', path.stem)}-{label}.gguf" if wanted else f"{path.stem}-retagged.gguf"
        target = Path(output or path.parent) / name
    else:
        target = fill_template(Path(output), label)
    check_target(target, [path])
    if not dry_run:
        write_plan(plan, target, threads, progress)
    return report_of(plan, str(path), target, dry_run=dry_run, seconds=time.perf_counter() - started)
