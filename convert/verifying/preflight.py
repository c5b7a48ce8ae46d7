"""Refuse a verification that is bound to fail or to do harm, before any weight is downloaded or run."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from gguf_tools.common.errors import Error
from gguf_tools.container.parts import GgufModel, read_model, whole_path
from gguf_tools.options import PathLike
from gguf_tools.storage.targets import check_target, check_writable

from ..checkpoint.folder import Folder
from ..checkpoint.members import model_files
from ..opening.loading import load
from ..options import SourceOptions
from ..text.chunks import check_sample
from .reference import Sample


def outputs_of(files: Sequence[Path], plot: PathLike | None, *, writes_tags: bool) -> list[Path]:
    """The plot and the tags files that a run would write."""
    tags = [whole_path(file).with_suffix(".prec-a4.txt") for file in files] if writes_tags else []
    return [Path(plot), *tags] if plot else tags


def check_request(source: PathLike, sample: Sample, outputs: Sequence[Path], *, writes_tags: bool) -> None:
    """Raise `Error` for a bad text or device, or an output that cannot be written. The source is not opened."""
    check_sample(sample.text, sample.context, sample.chunks)
    if not Path(source).is_file():
        from ..running.devices import open_device  # it says so if torch is missing

        open_device(sample.device)
    elif writes_tags:
        raise Error("--activations runs the source's layers, so SOURCE must be a checkpoint that transformers has.")
    for output in outputs:
        check_writable(output)


def check_outputs(
    source: Folder | GgufModel,
    opening: SourceOptions,
    files: Sequence[Path],
    sample: Sample,
    outputs: Sequence[Path],
    *,
    adapter_apart: bool,
) -> None:
    """Raise `Error` for an output that is an input."""
    if not outputs:
        return
    inputs = [Path(sample.text)] if sample.text else []
    if isinstance(source, GgufModel):
        inputs += source.paths
    else:
        inputs += model_files(load(source, opening, adapter_apart=adapter_apart).folder)
    inputs += [part for file in files for part in _with_other_parts(file)]
    for output in outputs:
        check_target(output, inputs)


def _with_other_parts(file: Path) -> list[Path]:
    with contextlib.suppress(Error):  # a damaged file is reported in its turn
        return read_model(file).paths
    return [file]
