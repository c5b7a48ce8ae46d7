"""Judge GGUF files against their source, as gguf-verify does."""

import logging
import math
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from gguf_tools import check
from gguf_tools.common.arrays import Floats
from gguf_tools.common.errors import Error
from gguf_tools.common.extras import require_extra
from gguf_tools.common.records import readable
from gguf_tools.container.parts import GgufModel, read_model
from gguf_tools.options import PathLike, Progress
from gguf_tools.options.values import one_or_several
from gguf_tools.runtimes.architectures import architecture_of
from gguf_tools.storage.inputs import InputFile
from gguf_tools.workers.threads import thread_count

from ..drafts.mapped import open_model
from ..mapping.blocks.dense_modules import DENSE_NAMES
from ..options import SourceOptions
from ..reports import Divergence, FileVerdict, VerifyReport
from . import llama
from .adapter import AdapterFindings, check_adapter_request, judge_adapter, open_adapted
from .differences import Difference, is_accepted
from .limit import default_limit
from .measures import score_error
from .preflight import check_request
from .reference import Reference, Sample, from_checkpoint, from_gguf, original_of
from .runtime import RuntimeFailure, in_child
from .structure import compare_structure
from .vocabulary import Expected, expected_of, vocabulary_differences

logger = logging.getLogger(__name__)

_DEFAULT_CHUNKS = 8
_MOST_SUSPECTS = 10


@dataclass(frozen=True)
class _Demands:
    """The arguments of `verify` that apply to each file."""

    max_kld: float | None
    accept: tuple[str, ...]
    activations: bool
    threads: int | None
    adapter: AdapterFindings | None = None  # it is applied to each file


def verify(
    source: PathLike,
    files: PathLike | Sequence[PathLike],
    *,
    revision: str | None = None,
    base: PathLike | None = None,
    base_revision: str | None = None,
    remote: bool = False,
    architecture: str | None = None,
    mistral_format: bool = False,
    lora: PathLike | None = None,
    text: PathLike | None = None,
    chunks: int | None = None,
    context: int | None = None,
    max_kld: float | None = None,
    accept: str | Sequence[str] = (),
    activations: bool = False,
    plot: PathLike | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Run GGUF files in llama.cpp, and compare each with its source: a checkpoint, or another GGUF file.

    The arguments are the options of `gguf-verify`. A bad file gives a report that has not `passed`; `Error` is raised
    if the source cannot be run. `accept` has globs for the tensors and keys that were changed on purpose.
    With `lora`, an adapter's GGUF file, the source is that PEFT adapter and the files are its base.
    `progress` is called with the source's layers done and their number.
    """
    started = time.perf_counter()
    if isinstance(files, str | os.PathLike):
        files = [files]
    paths = [InputFile.at(Path(file)).path for file in files]
    if plot:
        _require_plottable(plot)
    sample = Sample(text, context, chunks or _DEFAULT_CHUNKS, device, threads)
    demands = _Demands(max_kld, one_or_several(accept), activations, threads)
    opening = SourceOptions(revision=revision, base=base, base_revision=base_revision, remote=remote)
    opening = opening.replace(architecture=architecture, mistral_format=mistral_format)
    adapter_paths = [] if lora is None else [InputFile.at(Path(lora)).path]
    if adapter_paths:
        check_adapter_request(source, activations)
    check_request(source, opening, paths + adapter_paths, sample, plot, activations, adapter_apart=lora is not None)
    with tempfile.TemporaryDirectory() as folder:
        if Path(source).is_file():
            reference = from_gguf(Path(source), sample, Path(folder))
        elif adapter_paths:
            adapted = open_adapted(source, opening, dense_modules=any(map(_has_dense_modules, paths)))
            demands = replace(demands, adapter=judge_adapter(adapter_paths[0], adapted, threads))
            reference = from_checkpoint(adapted.merged, sample, Path(folder), progress)
            reference = replace(reference, original=original_of(adapted.base))
        else:
            model = open_model(
                source,
                revision,
                base,
                remote,
                base_revision,
                architecture=architecture,
                mistral_format=mistral_format,
                dense_modules=any(map(_has_dense_modules, paths)),
            )
            reference = from_checkpoint(model, sample, Path(folder), progress)
        expected = expected_of(reference)
        verdicts = [_judge(path, reference, expected, demands) for path in paths]
    if plot:
        _plot(verdicts, Path(plot))
    return VerifyReport(
        source=readable(os.fspath(source)),
        passed=all(verdict.passed for verdict in verdicts),
        device=reference.prepared.runner.device.label if reference.prepared else "cpu",
        tokens=sum(map(len, reference.chunks)),
        files=verdicts,
        seconds=round(time.perf_counter() - started, 3),
    )


def _has_dense_modules(path: Path) -> bool:
    try:
        return f"{DENSE_NAMES[0]}.weight" in read_model(path).tensors
    except Error:  # a damaged file is reported in its turn
        return False


def _require_plottable(plot: PathLike) -> None:
    require_extra("verify", "matplotlib")
    if Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise Error(f"The plot {plot} must be a .png, .svg or .pdf file.")


def _plot(verdicts: list[FileVerdict], path: Path) -> None:
    from .plot import draw  # matplotlib is slow to import

    points = {}
    for verdict in verdicts:
        if divergence := verdict.divergence:
            points[Path(verdict.file).stem] = verdict.size_bytes, divergence.mean_kld, divergence.mean_kld_error
    draw(points, path)


@dataclass(frozen=True)
class _Outcome:
    """How a file's outputs compare with the source's."""

    problem: str | None
    divergence: Divergence | None = None
    embedding_error: float | None = None
    score_error: float | None = None


def _judge(path: Path, reference: Reference, expected: Expected, demands: _Demands) -> FileVerdict:
    """Apply every check to one file, from the cheapest to the dearest."""
    label = readable(str(path))
    logger.info("Checking %s, and comparing its keys and tensors with the source's", label)
    checked = check(path, threads=demands.threads)
    if not checked.parts:  # not even the header could be read
        return FileVerdict(file=label, passed=False, problems=checked.problems, suspects=[], warnings=[], size_bytes=0)

    model = read_model(path)
    findings = compare_structure(model, reference.original, demands.threads)
    differences = list(findings.differences)

    logger.info("Running %s in llama.cpp", label)
    threads, flash_attention = thread_count(demands.threads), architecture_of(model.metadata).needs_flash_attention
    run = llama.Run(model.paths[0], reference.chunks, reference.is_encoder, threads, flash_attention)
    adapter_problems = []
    if adapter := demands.adapter:
        run = replace(run, adapter=adapter.path)
        adapter_problems = adapter.problems_with(model)
        differences += adapter.differences
    try:
        differences += vocabulary_differences(model.paths[0], model.metadata, reference, expected)
        measures = in_child(partial(llama.compare, run, reference.outputs))
        scores = None if reference.scores is None else in_child(partial(llama.scores, run))
    except RuntimeFailure as failure:
        outcome = _Outcome(f"llama.cpp cannot run the file: {failure}.")
    else:
        outcome = _judge_outputs(measures, model, reference, findings.squared_error, demands.max_kld)
        if scores is not None:
            limit = demands.max_kld
            if limit is None:
                limit = default_limit(model, reference, findings.squared_error, 0)
            outcome = _with_scores(outcome, scores, reference, math.sqrt(limit))

    accepted = [each for each in differences if is_accepted(each, demands.accept)]
    others = [each for each in differences if not is_accepted(each, demands.accept)]
    faults, remarks = [each for each in others if each.is_fault], [each for each in others if not each.is_fault]
    problems = [*checked.problems, *adapter_problems, *expected.problems, *_texts(faults)]
    if outcome.problem:
        problems.append(outcome.problem)

    warnings = [*expected.warnings, *_texts(remarks), *_unused(demands.accept, differences)]
    study = None
    if demands.activations:
        from .activations import study as study_activations  # it needs torch, and a GGUF source does not

        study = study_activations(model, reference)
        if study is None:
            warnings.append("The file has no FP4 weights, so --activations has nothing to simulate.")
    return FileVerdict(
        file=label,
        passed=not problems,
        problems=list(map(readable, problems)),
        suspects=list(dict.fromkeys(readable(fault.names[0]) for fault in faults))[:_MOST_SUSPECTS],
        accepted=_texts(accepted),
        warnings=warnings,
        size_bytes=checked.size_bytes,
        divergence=outcome.divergence,
        embedding_error=outcome.embedding_error,
        score_error=outcome.score_error,
        activations=study,
    )


def _texts(differences: list[Difference]) -> list[str]:
    return list(dict.fromkeys(readable(difference.text) for difference in differences))


def _unused(patterns: Sequence[str], differences: list[Difference]) -> list[str]:
    unused = [pattern for pattern in patterns if not any(is_accepted(each, [pattern]) for each in differences)]
    return [f"--accept '{readable(pattern)}' matches nothing that differs from the source." for pattern in unused]


def _judge_outputs(
    measures: Floats, model: GgufModel, reference: Reference, weight_error: float, max_kld: float | None
) -> _Outcome:
    """Hold what `llama.compare` measured against `max_kld`, or else the limit that the weights' squared error earns."""

    def limit_for(measured: float) -> float:
        return default_limit(model, reference, weight_error, measured) if max_kld is None else max_kld

    if not np.isfinite(measures).all():
        return _Outcome("llama.cpp gives NaN or infinity.")
    problem = None
    if reference.is_encoder:  # its squared relative error takes the place of the divergence
        squared_errors, squared_norms = measures.T
        error = math.sqrt(squared_errors.sum() / squared_norms.sum())
        limit = math.sqrt(limit_for(error**2))
        if error > limit:
            problem = f"The embeddings' relative error is {error:.3g}, over {limit:.3g}."
        return _Outcome(problem, embedding_error=error)

    limit = limit_for(float(measures[:, 0].mean()))
    divergence = _summary(measures, limit)
    if divergence.mean_kld > limit:
        problem = f"The mean KL divergence is {divergence.mean_kld:.3g}, over the limit of {limit:.3g}."
    return _Outcome(problem, divergence=divergence)


def _with_scores(outcome: _Outcome, found: Floats, reference: Reference, limit: float) -> _Outcome:
    """Add how a classifier's scores compare. An earlier problem is kept, since wrong scores follow from it."""
    expected = reference.scores
    assert expected is not None
    if found.shape != expected.shape:
        problem = f"The file gives {found.shape[1]} scores for each text, and the source {expected.shape[1]}."
        return replace(outcome, problem=outcome.problem or problem)
    if not np.isfinite(found).all():
        return replace(outcome, problem=outcome.problem or "llama.cpp gives scores that are NaN or infinity.")
    error = score_error(expected, found)
    if error > limit and not outcome.problem:
        outcome = replace(outcome, problem=f"The scores' error is {error:.3g}, over {limit:.3g}.")
    return replace(outcome, score_error=error)


def _summary(measures: Floats, limit: float) -> Divergence:
    divergences, agreements, added_losses = measures.astype(np.float64).T
    return Divergence(
        mean_kld=divergences.mean(),
        mean_kld_error=divergences.std() / math.sqrt(len(divergences)),
        p99_kld=np.quantile(divergences, 0.99),
        top1_agreement=agreements.mean(),
        perplexity_ratio=math.exp(min(added_losses.mean(), 700)),  # more would overflow
        max_kld=limit,
    )
