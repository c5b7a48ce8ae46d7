"""Measure an importance matrix by running a model."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gguf_tools.common.diagnostics import Diagnostic
from gguf_tools.common.errors import Error
from gguf_tools.container.header import MAGIC
from gguf_tools.container.parts import read_model
from gguf_tools.container.types import F32
from gguf_tools.options import PathLike
from gguf_tools.storage.scratch import Scratch
from gguf_tools.storage.targets import check_space, check_target
from gguf_tools.tensors.names import OUTPUT
from gguf_tools.tensors.sources import Packing, Stored
from gguf_tools.writing.imatrix_files import ImportanceEntry, ImportanceMatrix, require_same_model
from gguf_tools.writing.resuming import file_versions, resuming

from ..checkpoint.members import model_files, versions_of
from ..opening.mapped import MappedModel, open_model
from ..options import MatrixOptions, SourceOptions
from ..rebuilding.model import rebuilt_model
from ..running.latent import holder_of
from ..running.resume_state import ResumeState
from ..running.sites import Site
from .hessians import SquaredInputs
from .prepared import Prepared, check_can_run, prepare
from .workspace import Workspace


@dataclass(frozen=True)
class MeasuredMatrix:
    """A new matrix, with the device that the model ran on."""

    matrix: ImportanceMatrix
    device: str
    warnings: list[Diagnostic]


@contextlib.contextmanager
def measured(
    source: PathLike, output: Path, options: MatrixOptions, others: Sequence[ImportanceMatrix]
) -> Iterator[MeasuredMatrix]:
    """Run a checkpoint or a GGUF file. The matrix is valid only inside the block, since it waits in a scratch file.

    Raises `Error` if the source cannot be read or run, or if `others`, which are to be added, are not of its model.
    """
    text, sample = options.text, options.sample
    assert text is not None
    check_can_run(text, sample.device, sample.context, sample.chunks)
    open_source = _open_gguf if _is_gguf(source) else _open_checkpoint
    model, files, versions = open_source(source, options.source)
    check_target(output, files)
    chunks = sample.chunks and sample.chunks + options.from_chunk
    prepared = prepare(model, text, sample.device, sample.context, chunks, options.run.threads, is_exact=False)
    if options.from_chunk >= len(prepared.batches):
        raise Error(f"{text} gives only {len(prepared.batches)} chunks. Give a longer text, or a lower --from-chunk.")
    prepared = replace(prepared, batches=prepared.batches[options.from_chunk :])
    sites = {name: site for name, site in prepared.sites.items() if options.process_output or name != OUTPUT}
    sizes = {name: site.source.matrices * site.source.row_length for name, site in sites.items()}
    for other in others:
        require_same_model(other, os.fspath(source), sizes)
    check_space({output: 2 * F32.bytes_for(sum(sizes.values()))})  # the sums wait in a scratch file
    with resuming(output, versions, [], options.run, options) as saved, Workspace(output.parent, saved) as workspace:
        scratch, resume_state = workspace.scratch("importance"), workspace.resume_state("importance")
        gathered = _MatrixEntries(sites, prepared, scratch, resume_state)
        prepared.runner.run_with_hook(
            prepared.batches,
            gathered.squares,
            after_layer=gathered.store,
            progress=options.run.progress,
            resume_state=resume_state,
        )
        entries = {name: gathered.entry(name) for name in sites}
        matrix = ImportanceMatrix(os.fspath(source), entries, [text.name], prepared.tokens, prepared.batches[0].numel())
        yield MeasuredMatrix(matrix, prepared.runner.device.label, model.warnings)


# A model, the files that no output may replace, and what tells them from any others.
_Opened = tuple[MappedModel, list[Path], Callable[[], Mapping[str, str]]]


def _is_gguf(source: PathLike) -> bool:
    """One that is absent or damaged goes by its name, so that the message is about a GGUF file."""
    path = Path(source)
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC or path.suffix == ".gguf"
    return path.suffix == ".gguf" and not os.path.isdir(path)  # noqa: PTH112 - it never raises


def _open_gguf(path: PathLike, options: SourceOptions) -> _Opened:
    if options.revision or options.base or options.remote or options.architecture or options.mistral_format:
        raise Error(
            f"{path} is a GGUF file. Leave out --revision, --base, --remote, --architecture and --mistral-format, "
            "which are for checkpoints."
        )
    file = read_model(Path(path))
    return rebuilt_model(file), file.paths, partial(file_versions, file.paths)


def _open_checkpoint(source: PathLike, options: SourceOptions) -> _Opened:
    model = open_model(source, options)
    return model, model_files(model.source.folder), partial(versions_of, model.source.folder)


class _MatrixEntries:
    """For each expert of each weight: the sum of squares of each input column, and the number of tokens.

    A layer's sums move to the scratch file when it is finished.
    """

    def __init__(
        self, sites: dict[str, Site], prepared: Prepared, scratch: Scratch, resume_state: ResumeState | None
    ) -> None:
        device = prepared.runner.device
        self.squares = SquaredInputs(device.sum_dtype)
        self.counts: dict[str, list[int]] = {}
        self._sites = sites
        self._scratch = scratch
        self._offsets = {
            name: scratch.reserve(F32.bytes_for(site.source.matrices * site.source.row_length))
            for name, site in sites.items()
        }
        if resume_state and resume_state.done:
            self.counts, sums, counts = resume_state.notes
            self.squares.sums = {key: each.to(device.place) for key, each in sums.items()}
            self.squares.counts = Counter(counts)

    def store(self, finished: Collection[str]) -> Any:
        """Store the sums of these parameters. Gives all that a later run needs beside the scratch file."""
        squares = self.squares
        for name, site in self._sites.items():
            if holder_of(site.parameter) in finished and name not in self.counts:
                self.counts[name] = [squares.counts[site.parameter, expert] for expert in range(site.source.matrices)]
                sums = np.zeros((site.source.matrices, site.source.row_length), np.float32)
                for expert in np.flatnonzero(self.counts[name]).tolist():
                    sums[expert] = squares.sums[site.parameter, expert].cpu().numpy()[site.columns]
                self._scratch.write(self._offsets[name], sums)
        for key in [key for key in squares.sums if holder_of(key[0]) in finished]:
            del squares.sums[key], squares.counts[key]
        self._scratch.sync()
        return self.counts, squares.sums, dict(squares.counts)

    def entry(self, name: str) -> ImportanceEntry:
        """A weight's stored sums and counts. As in llama-imatrix, the heads of latent attention share one count."""
        site, counts = self._sites[name], np.array(self.counts[name], np.float32)
        weight = site.source
        sums = Stored(
            origin=f"The input of {name}",
            shape=(weight.matrices, weight.row_length),
            stored_as=F32.name,
            packing=Packing(F32),
            storage=self._scratch,
            offset=self._offsets[name],
        )
        return ImportanceEntry(sums, counts if site.is_multiplied else counts[:1])
