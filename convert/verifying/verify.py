"""The library side of gguf-verify."""

import math
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gguf_tools import check
from gguf_tools.common.arrays import Floats
from gguf_tools.common.errors import Error
from gguf_tools.common.extras import require_extra
from gguf_tools.container.parts import read_model
from gguf_tools.options import PathLike, Progress
from gguf_tools.storage.inputs import InputFile
from gguf_tools.workers.threads import thread_count
from gguf_tools.writing.report import readable

from ..drafts.mapped import open_model
from ..reports import Divergence, FileVerdict, VerifyReport
from .limit import default_limit
from .reference import Reference, Sample, from_checkpoint, from_gguf
from .runtime import RuntimeFailure, in_child
from .structure import compare_structure
from .vocabulary import Expected, expected_of, vocabulary_problems

_DEFAULT_CHUNKS = 8


def verify(
    source: PathLike,
    files: PathLike | Sequence[PathLike],
    *,
    revision: str | None = None,
    base: PathLike | None = None,
    remote: bool = False,
    text: PathLike | None = None,
    chunks: int | None = None,
    context: int | None = None,
    max_kld: float | None = None,
    activations: bool = False,
    plot: PathLike | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Run GGUF files in llama.cpp, and compare each with its source: a checkpoint, or another GGUF file.

    The arguments are the options of `gguf-verify`. A bad file gives a report that has not `passed`; `Error` is raised
    if the source cannot be run. `progress` is called with the source's layers done and their number.
    """
    started = time.perf_counter()
    paths = [InputFile.at(Path(file)).path for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    if plot:
        require_extra("verify", "matplotlib")
        if Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise Error(f"The plot {plot} must be a .png, .svg or .pdf file.")
    sample = Sample(text, context, chunks or _DEFAULT_CHUNKS, device, threads)
    with tempfile.TemporaryDirectory() as folder:
        if Path(source).is_file():
            reference = from_gguf(Path(source), sample, Path(folder))
        else:
            reference = from_checkpoint(open_model(source, revision, base, remote), sample, Path(folder), progress)
        expected = expected_of(reference)
        verdicts = [_judge(path, reference, expected, max_kld, threads, activations) for path in paths]
    if plot:
        from .plot import draw

        measured = [(Path(it.file).stem, it.size_bytes, it.divergence) for it in verdicts if it.divergence]
        draw({name: (size, it.mean_kld, it.mean_kld_error) for name, size, it in measured}, Path(plot))
    return VerifyReport(
        source=readable(os.fspath(source)),
        passed=all(verdict.passed for verdict in verdicts),
        device=reference.prepared.runner.device.label if reference.prepared else "cpu",
        tokens=sum(map(len, reference.windows)),
        files=verdicts,
        seconds=round(time.perf_counter() - started, 3),
    )


def _judge(
    path: Path, reference: Reference, expected: Expected, max_kld: float | None, threads: int | None, activations: bool
) -> FileVerdict:
    checked, label = check(path, threads=threads), readable(str(path))
    problems, warnings = list(checked.problems), list(expected.warnings)
    if not checked.parts:
        return FileVerdict(file=label, passed=False, problems=problems, suspects=[], warnings=[], size_bytes=0)
    model = read_model(path)
    findings = compare_structure(model, reference.metadata, reference.tensors)
    problems += findings.problems

    def limit_for(found: float) -> float:
        return default_limit(model, reference, findings.squared_error, found) if max_kld is None else max_kld

    divergence = embedding_error = study = None
    try:
        problems += vocabulary_problems(model.paths[0], model.metadata, expected)
        run = (model.paths[0], reference.windows, reference.is_encoder, thread_count(threads), reference.outputs)
        measures = in_child("compare", *run)
    except RuntimeFailure as failure:
        problems.append(f"llama.cpp cannot run the file: {failure}.")
    else:
        if not np.isfinite(measures).all():
            problems.append("llama.cpp gives NaN or infinity.")
        elif reference.is_encoder:
            embedding_error = math.sqrt(measures[:, 0].sum() / measures[:, 1].sum())
            if embedding_error > (limit := math.sqrt(limit_for(embedding_error**2))):
                problems.append(f"The embeddings' relative error is {embedding_error:.3g}, over {limit:.3g}.")
        else:
            divergence = _summary(measures, limit := limit_for(float(measures[:, 0].mean())))
            if divergence.mean_kld > limit:
                problems.append(f"The mean KL divergence is {divergence.mean_kld:.3g}, over the limit of {limit:.3g}.")
    if activations:
        from .activations import study as study_activations

        if (study := study_activations(model, reference)) is None:
            warnings.append("The file has no FP4 weights, so --activations has nothing to simulate.")
    return FileVerdict(
        file=label,
        passed=not problems,
        problems=list(map(readable, problems)),
        suspects=list(map(readable, findings.suspects)) if problems else [],
        warnings=warnings,
        size_bytes=checked.size_bytes,
        divergence=divergence,
        embedding_error=embedding_error,
        activations=study,
    )


def _summary(measures: Floats, limit: float) -> Divergence:
    divergences, agreements, surprises = measures.astype(np.float64).T
    return Divergence(
        mean_kld=divergences.mean(),
        mean_kld_error=divergences.std() / math.sqrt(len(divergences)),
        p99_kld=np.quantile(divergences, 0.99),
        top1_agreement=agreements.mean(),
        perplexity_ratio=math.exp(min(surprises.mean(), 700)),
        max_kld=limit,
    )
