"""Make an importance matrix, as gguf-calibrate does."""

import logging
import os
import time
from pathlib import Path

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.container.types import F32
from gguf_tools.container.values import Kind, Metadata, array, natural
from gguf_tools.options import PathLike, Progress
from gguf_tools.planning.importance import COUNTS_SUFFIX, SUMS_SUFFIX
from gguf_tools.planning.plan import Plan, kept
from gguf_tools.storage.targets import check_space, check_target, check_writable
from gguf_tools.tensors.sources import constant
from gguf_tools.workers.threads import thread_count
from gguf_tools.writing.write_plan import write_plans

from ..checkpoint.members import model_files
from ..drafts.mapped import open_model
from ..reports import CalibrationReport
from ..running.sites import Site
from .moments import Squares
from .prepared import Prepared, check_can_run, prepare

logger = logging.getLogger(__name__)


def calibrate(
    source: PathLike,
    output: PathLike = "imatrix.gguf",
    *,
    text: PathLike,
    revision: str | None = None,
    base: PathLike | None = None,
    remote: bool = False,
    architecture: str | None = None,
    mistral_format: bool = False,
    chunks: int | None = None,
    context: int | None = None,
    process_output: bool = False,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> CalibrationReport:
    """Write an importance matrix in llama.cpp's format. The arguments are the options of `gguf-calibrate`.

    `progress` is called with the layers done and their number. Raises `Error` if the source cannot be read or run, or
    the output cannot be written.
    """
    started = time.perf_counter()
    check_target(Path(output), [Path(text)])
    check_writable(Path(output))
    thread_count(threads)
    check_can_run(text, device, context, chunks)
    model = open_model(source, revision, base, remote, architecture=architecture, mistral_format=mistral_format)
    check_target(Path(output), model_files(model.source.folder))
    prepared = prepare(model, text, device, context, chunks, threads)
    sites = {name: site for name, site in prepared.sites.items() if process_output or name != "output.weight"}
    floats = sum(site.source.matrices * (site.source.row_length + 1) for site in sites.values())
    check_space({Path(output): F32.bytes_for(floats)})
    squares = Squares(prepared.runner.device.sum_dtype)
    prepared.runner.watch(prepared.batches, squares, progress=progress)

    tensors = []
    unrouted = {}
    for name, site in sites.items():
        sums, counts = _entry(site, squares)
        for suffix, values in ((SUMS_SUFFIX, sums), (COUNTS_SUFFIX, np.array(counts)[:, None])):
            tensors.append(kept(name + suffix, constant(f"The input of {name}", values)))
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


def _entry(site: Site, squares: Squares) -> tuple[Floats, list[int]]:
    """For each expert of a weight: the sum of squares of each input column, and the number of tokens."""
    counts = [squares.counts[site.parameter, expert] for expert in range(site.source.matrices)]
    sums = np.zeros((site.source.matrices, site.source.row_length), np.float32)
    for expert, count in enumerate(counts):
        if count:
            sums[expert] = squares.sums[site.parameter, expert].cpu().numpy()[site.columns]
    return sums, counts


def _metadata(text: PathLike, prepared: Prepared) -> Metadata:
    return {
        "general.type": natural("imatrix"),
        "imatrix.datasets": array(Kind.STRING, [Path(text).name]),
        "imatrix.chunk_count": natural(len(prepared.batches)),
        "imatrix.chunk_size": natural(prepared.batches[0].numel()),
    }
