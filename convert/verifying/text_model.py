"""Examine the file of a text model: its keys, tensors and vocabulary, and what llama.cpp computes from it."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from gguf_tools.common.steps import log_step
from gguf_tools.container.parts import GgufModel
from gguf_tools.runtimes.architectures import architecture_of
from gguf_tools.workers.threads import thread_count

from ..child_process import RuntimeFailure, in_child
from . import llama
from .adapter import AdapterFindings
from .behaviour.text_model import Verified, observe_text_model
from .differences import Mismatch, declared, minor
from .limit import default_limit, usual_limit
from .outcomes import Outcome, outcome_of, with_scores
from .reference import SourceReference
from .runtime_verdicts import Observed
from .structure import compare_structure
from .verdicts import Demands, Evidence
from .vocabulary import Expected, vocabulary_differences

# The source runs unaltered, so these major differences are part of the divergence, and accepting one accepts that.
# The exact checks still hold every key and tensor, and --max-kld still sets a limit.
_CHANGE_THE_LOGITS = ("expert-group-routing", "yarn-ramp")
_NOT_TRIED = "The file was not tried, since our own llama.cpp does not run it."


def examine_model(
    reference: SourceReference,
    expected: Expected,
    demands: Demands,
    adapter: AdapterFindings | None,
    model: GgufModel,
) -> Evidence:
    """Apply every check to one file, from the cheapest to the dearest. It runs with the `adapter`, if there is one."""
    log_step("Comparing the keys and tensors of %s with the source's", model.paths[0])
    findings = compare_structure(model, reference.original, demands.threads)
    differences, warnings = list(findings.differences), list(expected.warnings)
    problems = adapter.problems_with(model) if adapter else []
    if reference.model:
        differences += declared(reference.model.warnings)
        warnings += minor(reference.model.warnings)
    if adapter:
        differences += adapter.differences
    threads, flash_attention = thread_count(demands.threads), architecture_of(model.metadata).needs_flash_attention
    adapter_path = adapter.path if adapter else None
    run = llama.Run(model.paths[0], reference.chunks, reference.is_encoder, threads, flash_attention, adapter_path)
    could_not_run, measures = False, None
    try:
        differences += vocabulary_differences(model.paths[0], model.metadata, reference, expected)
        if demands.exact_only:
            return Evidence(differences, problems, warnings=warnings)
        log_step("Running %s in llama.cpp", model.paths[0])
        measures = in_child(partial(llama.compare, run, reference.outputs))
        scores = None if reference.scores is None else in_child(partial(llama.scores, run))
    except RuntimeFailure as failure:
        outcome = Outcome(f"llama.cpp cannot run the file: {failure}.")
        could_not_run = True
    else:
        outcome = outcome_of(measures, model, reference, findings.squared_error, demands.max_kld)
        if scores is not None:
            limit = demands.max_kld
            if limit is None:
                limit = default_limit(model, reference, findings.squared_error, 0)
            outcome = with_scores(outcome, scores, reference, math.sqrt(limit))

    causes = tuple(each.names[0] for each in differences if each.is_declared and each.names[0] in _CHANGE_THE_LOGITS)
    if causes and outcome.is_over_limit and demands.max_kld is None:
        differences.append(Mismatch(causes, f"{outcome.problem} That includes the effect of {', '.join(causes)}."))
        outcome = replace(outcome, problem=None)

    observations = [Observed(each.name, not_checked={"loading": _NOT_TRIED}) for each in demands.runtimes]
    if demands.runtimes and measures is not None and not could_not_run and np.isfinite(measures).all():
        most = usual_limit(model, findings.squared_error) if outcome.is_over_limit else math.inf
        file = Verified(model, run, None if reference.is_encoder else measures[:, 0], most, differences)
        try:
            observations = observe_text_model(file, reference, expected, demands.runtimes, demands.accept)
        except RuntimeFailure as failure:
            problems.append(f"llama.cpp cannot run the file on a short text: {failure}.")

    study = None
    if demands.activations:
        from .activations import study as study_activations  # it needs torch, and a GGUF source does not

        study = study_activations(model, reference, warnings, suggest_tags=demands.suggest_tags)
    figures = {
        "divergence": outcome.divergence,
        "embedding_error": outcome.embedding_error,
        "score_error": outcome.score_error,
        "activations": study,
        "could_not_run": could_not_run,
    }
    return Evidence(differences, problems, outcome.problem, warnings, figures, observations)
