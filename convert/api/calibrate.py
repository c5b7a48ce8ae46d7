"""Make an importance matrix, merge some, or both. This is `gguf-calibrate`."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, Unpack

from gguf_tools.common.diagnostics import Diagnostic
from gguf_tools.common.errors import Error
from gguf_tools.common.records import warning_fields
from gguf_tools.common.steps import log_step
from gguf_tools.options import PathLike, values
from gguf_tools.options.declaration import parse_options
from gguf_tools.options.keywords import Paths
from gguf_tools.options.validation import validated_options
from gguf_tools.storage.targets import check_target, check_writable
from gguf_tools.writing.imatrix_files import WRITERS, merged, read_matrix

from ..options import MatrixOptions
from ..reports import CalibrationReport
from ..text.chunks import CONTEXT
from .keywords import MatrixKeywords


class _Unnamed(str):
    """A default path, which no caller has chosen."""


_USUAL_NAME = _Unnamed("imatrix.gguf")


@validated_options(MatrixOptions)
def calibrate(
    source: PathLike | None = None,
    output: PathLike = _USUAL_NAME,
    *,
    in_files: Paths = (),
    output_format: Literal["gguf", "dat"] = "gguf",
    **options: Unpack[MatrixKeywords],
) -> CalibrationReport:
    """Write an importance matrix in llama.cpp's format. The arguments are the options of `gguf-calibrate`.

    `source` is a checkpoint or a GGUF file, which is run on the file `text`, with "builtin" on the built-in corpus, or
    with "self" on text that it generates. The matrices `in_files` are added to the result; with no source, they are
    only merged. `progress` is called with the layers done and their number.

    With no `output` it writes imatrix.gguf, but replaces no file of that name.

    Raises `Error` if an input cannot be read or run, or the output cannot be written.
    """
    started = time.perf_counter()
    parsed = parse_options(MatrixOptions, options)
    text, device = parsed.text, ""
    path, earlier_paths = Path(output), list(values.as_paths(in_files))
    if source is None and (text or not earlier_paths):
        raise Error("There is no model to run. Give a SOURCE, or only matrices to merge with --in-file.")
    if source is not None and not text:
        raise Error("There is no text to run the model on. Give `builtin`, a file, or `self` for generated text.")
    check_target(path, [*earlier_paths, *filter(None, [values.as_file(text)])])
    if isinstance(output, _Unnamed) and path.exists():  # a matrix does not say which model it is of
        raise Error(f"{path} was not named as an output. Name it with --output to replace it, or name another file.")
    check_writable(path)
    matrices = [read_matrix(file, parsed.sample.context or CONTEXT) for file in earlier_paths]
    warnings: list[Diagnostic] = []
    with ExitStack() as stack:
        if source is not None and text:
            from ..measuring.imatrix import measured  # it says so if torch is missing

            new = stack.enter_context(measured(source, path, parsed, matrices))
            matrices, device, warnings = [*matrices, new.matrix], new.device, new.warnings
        matrix = merged(matrices)
        log_step("Writing the importance of %d weights to %s", len(matrix.entries), path)
        WRITERS[output_format](matrix, path)
    return CalibrationReport(
        source="" if source is None else os.fspath(source),
        output=str(os.fspath(output)),
        device=device,
        tokens=matrix.tokens,
        chunks=matrix.chunks,
        entries=len(matrix.entries),
        unrouted_experts=matrix.unrouted_experts(),
        merged=[str(file) for file in earlier_paths],
        **warning_fields(warnings),
        seconds=round(time.perf_counter() - started, 3),
    )
