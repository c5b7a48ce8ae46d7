"""The library side of gguf-calibrate."""

import os
import time
from pathlib import Path

import numpy as np

from gguf_tools.container.values import Kind, array, natural
from gguf_tools.options import PathLike, Progress
from gguf_tools.planning.importance import COUNTS_SUFFIX, SUMS_SUFFIX
from gguf_tools.planning.plan import Plan, kept
from gguf_tools.storage.outputs import check_target
from gguf_tools.tensors.sources import constant
from gguf_tools.writing.write_plan import write_plans

from ..drafts.mapped import open_model
from ..reports import CalibrationReport
from .moments import Squares
from .prepared import prepare


def calibrate(
    source: PathLike,
    output: PathLike = "imatrix.gguf",
    *,
    text: PathLike,
    revision: str | None = None,
    base: PathLike | None = None,
    remote: bool = False,
    chunks: int | None = None,
    context: int | None = None,
    process_output: bool = False,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> CalibrationReport:
    """Write an importance matrix in llama.cpp's format. The arguments are the options of `gguf-calibrate`.

    `progress` is called with the layers done and their number.
    """
    started, model = time.perf_counter(), open_model(source, revision, base, remote)
    check_target(Path(output), [*model.source.folder.opened, Path(text)])
    prepared = prepare(model, text, device, context, chunks, threads)
    squares = Squares(prepared.runner.device.sum_dtype)
    for _ in prepared.runner.outputs(prepared.batches, watcher=squares, logits=False, progress=progress):
        pass

    tensors, unrouted = [], {}
    for name, site in prepared.sites.items():
        if name != "output.weight" or process_output:
            counts = [squares.counts[site.parameter, expert] for expert in range(site.source.matrices)]
            sums = np.zeros((site.source.matrices, site.source.row_length), np.float32)
            for expert in np.flatnonzero(counts).tolist():
                sums[expert] = squares.sums[site.parameter, expert].cpu().numpy()[site.columns]
            for suffix, values in ((SUMS_SUFFIX, sums), (COUNTS_SUFFIX, np.array(counts)[:, None])):
                tensors.append(kept(name + suffix, constant(f"The input of {name}", values)))
            if not all(counts):
                unrouted[name] = [expert for expert, count in enumerate(counts) if not count]
    metadata = {
        "general.type": natural("imatrix"),
        "imatrix.datasets": array(Kind.STRING, [Path(text).name]),
        "imatrix.chunk_count": natural(len(prepared.batches)),
        "imatrix.chunk_size": natural(prepared.batches[0].numel()),
    }
    write_plans([{Path(output): Plan(metadata, tensors)}])
    return CalibrationReport(
        source=os.fspath(source),
        output=os.fspath(output),
        device=prepared.runner.device.label,
        tokens=prepared.tokens,
        chunks=len(prepared.batches),
        entries=len(tensors) // 2,
        unrouted_experts=unrouted,
        warnings=model.warnings,
        seconds=round(time.perf_counter() - started, 3),
    )
