"""Verify the files that do not run by themselves: projectors and MTP heads."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from gguf_tools.common.diagnostics import note
from gguf_tools.common.errors import Error
from gguf_tools.container.parts import GgufModel, read_model
from gguf_tools.runtimes.mtp import is_mtp_head
from gguf_tools.runtimes.projectors import is_projector

from ..checkpoint.folder import Folder
from ..opening.loading import load
from ..opening.mapped import map_model
from ..options import LayoutOptions, MappingOptions, SourceOptions
from ..reports import FileVerdict
from . import projector
from .contents import contents_of_file
from .reference import original_of
from .structure import ExpectedFile, compare_structure
from .verdicts import Demands, Evidence, verdict_on

HEAD_NOT_RUN = note(
    "not-run",
    "mtp",
    "An MTP head does not run by itself, so only its keys and tensors were compared with the source's. To run it, give "
    "the text model's file too, and a llama.cpp as --runtime.",
)


def verify_side_files(
    source: Folder | GgufModel, opening: SourceOptions, paths: Sequence[Path], demands: Demands, folder: Path
) -> dict[Path, FileVerdict]:
    """A verdict on each of the files that is a side file. `folder` is for what is needed to run them."""
    verdicts: dict[Path, FileVerdict] = {}
    projectors, heads = _by_kind(paths, source if isinstance(source, GgufModel) else None)
    if projectors:
        if demands.exact_only:
            towers = projector.without_running(source if isinstance(source, GgufModel) else load(source, opening))
        elif isinstance(source, GgufModel):
            towers = projector.from_gguf(source, folder, demands.threads)
        else:
            towers = projector.from_checkpoint(load(source, opening), folder)
        examine = partial(projector.examine_projector, towers, demands)
        verdicts |= {path: verdict_on(path, examine, demands) for path in projectors}
    if heads:
        if isinstance(source, GgufModel):
            original = ExpectedFile(source.metadata, contents_of_file(source))
        else:
            options = MappingOptions(drop_extra_tokens=True)
            original = original_of(map_model(load(source, opening), options, LayoutOptions(mtp=True)))
        verdicts |= {path: verdict_on(path, partial(_examine_head, original, demands), demands) for path in heads}
    return verdicts


def _by_kind(paths: Sequence[Path], source: GgufModel | None) -> tuple[list[Path], list[Path]]:
    """The projectors and the MTP heads. A GGUF source is of one kind, and all files must be of it."""
    projectors, heads = [], []
    for path in paths:
        with suppress(Error):  # a damaged file is reported in its turn
            model = source or read_model(path)
            if is_projector(model.metadata):
                projectors.append(path)
            elif is_mtp_head(model.metadata, model.tensors):
                heads.append(path)
    return projectors, heads


def _examine_head(original: ExpectedFile, demands: Demands, model: GgufModel) -> Evidence:
    return Evidence(compare_structure(model, original, demands.threads).differences, warnings=[HEAD_NOT_RUN])
