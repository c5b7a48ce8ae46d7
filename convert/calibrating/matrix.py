"""Make an importance matrix, as gguf-calibrate does."""

import logging
import os
import time
from collections import Counter
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gguf_tools.container.types import F32
from gguf_tools.container.values import Kind, Metadata, array, natural
from gguf_tools.options import PathLike, Progress, RunOptions, values
from gguf_tools.options.declaration import option
from gguf_tools.planning.importance import COUNTS_SUFFIX, SUMS_SUFFIX
from gguf_tools.planning.plan import Plan, kept
from gguf_tools.storage.scratch import Scratch
from gguf_tools.storage.targets import check_space, check_target, check_writable
from gguf_tools.tensors.sources import Packing, Source, Stored, constant
from gguf_tools.workers.threads import thread_count
from gguf_tools.writing.resuming import resuming
from gguf_tools.writing.write_plan import write_plans

from ..checkpoint.members import model_files, versions_of
from ..drafts.mapped import open_model
from ..options import SampleOptions, SourceOptions
from ..reports import CalibrationReport
from ..running.bookmark import Bookmark
from ..running.sites import Site
from .moments import Squares
from .prepared import Prepared, check_can_run, prepare
from .workspace import Workspace

logger = logging.getLogger(__name__)


class _Settings(RunOptions, SampleOptions, SourceOptions):
    """What must stay the same for a run to be resumed."""

    text: Path | None = option(None, None, parse=values.input_file)
    process_output: bool = option(False, None)


def calibrate(
    source: PathLike,
    output: PathLike = "imatrix.gguf",
    *,
    text: PathLike | None = None,
    revision: str | None = None,
    base: PathLike | None = None,
    remote: bool = False,
    architecture: str | None = None,
    mistral_format: bool = False,
    chunks: int | None = None,
    context: int | None = None,
    process_output: bool = False,
    resume: bool = False,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> CalibrationReport:
    """Write an importance matrix in llama.cpp's format. The arguments are the options of `gguf-calibrate`.

    With no `text`, the model generates one. `progress` is called with the layers done and their number. Raises
    `Error` if the source cannot be read or run, or the output cannot be written.
    """
    started = time.perf_counter()
    text = text or values.GENERATED
    file = None if values.is_generated(text) else Path(text)
    check_target(Path(output), [file] if file else [])
    check_writable(Path(output))
    thread_count(threads)
    check_can_run(file, device, context, chunks)
    model = open_model(source, revision, base, remote, architecture=architecture, mistral_format=mistral_format)
    check_target(Path(output), model_files(model.source.folder))
    prepared = prepare(model, text, device, context, chunks, threads)
    sites = {name: site for name, site in prepared.sites.items() if process_output or name != "output.weight"}
    floats = sum(site.source.matrices * (site.source.row_length + 1) for site in sites.values())
    check_space({Path(output): 2 * F32.bytes_for(floats)})  # the sums wait in a scratch file
    settings = _Settings(text=Path(text), process_output=process_output, chunks=chunks, context=context, resume=resume)
    settings = settings.replace(device=device, architecture=architecture, mistral_format=mistral_format)
    with (
        resuming(Path(output), partial(versions_of, model.source.folder), [], settings) as saved,
        (workspace := Workspace(Path(output).parent, saved)).scratch("importance") as scratch,
    ):
        bookmark = workspace.bookmark("importance")
        entries = _Entries(sites, prepared, scratch, bookmark)
        prepared.runner.watch(
            prepared.batches, entries.squares, after_layer=entries.store, progress=progress, bookmark=bookmark
        )
        tensors = []
        unrouted = {}
        for name in sites:
            counts = entries.counts[name]
            tensors.append(kept(name + SUMS_SUFFIX, entries.sums(name)))
            tensors.append(kept(name + COUNTS_SUFFIX, constant(f"The input of {name}", np.array(counts)[:, None])))
            if not all(counts):
                unrouted[name] = [expert for expert, count in enumerate(counts) if not count]
        logger.info("Writing the importance of %d weights to %s", len(sites), output)
        write_plans([{Path(output): Plan(_metadata(text, prepared), tensors)}])
    return CalibrationReport(
        source=os.fspath(source),
        output=os.fspath(output),
        device=prepared.runner.device.label,
        tokens=prepared.tokens,
        chunks=len(prepared.batches),
        entries=len(sites),
        unrouted_experts=unrouted,
        warnings=model.warnings,
        seconds=round(time.perf_counter() - started, 3),
    )


class _Entries:
    """For each expert of each weight: the sum of squares of each input column, and the number of tokens.

    A layer's sums move to the scratch file when it is finished.
    """

    def __init__(self, sites: dict[str, Site], prepared: Prepared, scratch: Scratch, bookmark: Bookmark | None) -> None:
        device = prepared.runner.device
        self.squares = Squares(device.sum_dtype)
        self.counts: dict[str, list[int]] = {}
        self._sites = sites
        self._scratch = scratch
        self._offsets = {
            name: scratch.reserve(F32.bytes_for(site.source.matrices * site.source.row_length))
            for name, site in sites.items()
        }
        if bookmark and bookmark.done:
            self.counts, sums, counts = bookmark.notes
            self.squares.sums = {key: each.to(device.place) for key, each in sums.items()}
            self.squares.counts = Counter(counts)

    def store(self, finished: Collection[str]) -> Any:
        """Store the sums of these parameters. Gives all that a later run needs beside the scratch file."""
        squares = self.squares
        for name, site in self._sites.items():
            if site.parameter in finished and name not in self.counts:
                self.counts[name] = [squares.counts[site.parameter, expert] for expert in range(site.source.matrices)]
                sums = np.zeros((site.source.matrices, site.source.row_length), np.float32)
                for expert in np.flatnonzero(self.counts[name]).tolist():
                    sums[expert] = squares.sums[site.parameter, expert].cpu().numpy()[site.columns]
                self._scratch.write(self._offsets[name], sums)
        for key in [key for key in squares.sums if key[0] in finished]:
            del squares.sums[key], squares.counts[key]
        self._scratch.sync()
        return self.counts, squares.sums, dict(squares.counts)

    def sums(self, name: str) -> Source:
        """A weight's stored sums, with a row for each expert."""
        weight = self._sites[name].source
        return Stored(
            origin=f"The input of {name}",
            shape=(weight.matrices, weight.row_length),
            stored_as=F32.name,
            packing=Packing(F32),
            storage=self._scratch,
            offset=self._offsets[name],
        )


def _metadata(text: PathLike, prepared: Prepared) -> Metadata:
    return {
        "general.type": natural("imatrix"),
        "imatrix.datasets": array(Kind.STRING, [Path(text).name]),
        "imatrix.chunk_count": natural(len(prepared.batches)),
        "imatrix.chunk_size": natural(prepared.batches[0].numel()),
    }
