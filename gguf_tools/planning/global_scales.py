"""Give global scales to the weights that are encoded as NVFP4."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..container import types
from ..runtimes.architectures import architecture_of, hyperparameter
from ..runtimes.mtp import is_skipped_by_default
from ..tensors.sources import Source, row_spans
from ..workers.threads import Runner
from .model_spec import Choice, ModelSpec
from .peaks import ScalesOnDemand, peak_of, scale_for
from .plan import PlannedTensor


@dataclass(frozen=True)
class _Peak:
    """The job that finds the largest magnitude in some rows of one matrix."""

    source: Source
    start: int
    stop: int
    result_bytes: int = 8

    def __call__(self) -> float:
        return peak_of(self.source, self.start, self.stop)


def with_global_scales(spec: ModelSpec, choices: Sequence[Choice], run: Runner | None) -> list[Choice]:
    """Give a global scale to each weight that is encoded as NVFP4, where llama.cpp applies one.

    With `run` they are measured now, in a pass of their own. Without, nothing is read until a job needs a scale.
    """
    sources = weights_to_scale(spec, choices)
    scales: Mapping[Source, tuple[float, ...] | ScalesOnDemand]
    scales = _measured(sources, run) if run else {source: ScalesOnDemand(source) for source in sources}

    def scaled(tensor: PlannedTensor) -> PlannedTensor:
        is_scaled = _is_new_nvfp4(tensor) and tensor.name in sources.get(tensor.source, ())
        return replace(tensor, divisors=scales[tensor.source]) if is_scaled else tensor

    return [{name: scaled(tensor) for name, tensor in choice.items()} for choice in choices]


def weights_to_scale(spec: ModelSpec, choices: Sequence[Choice]) -> dict[Source, set[str]]:
    """The sources that get a new global scale in any of the choices, with their names. A transform makes another."""
    if hyperparameter(spec.metadata, "block_count") is None:  # the file is for another runtime
        return {}
    architecture = architecture_of(spec.metadata)
    fresh = [tensor for choice in choices for tensor in choice.values() if _is_new_nvfp4(tensor)]
    loaded = [tensor for tensor in fresh if not is_skipped_by_default(spec.metadata, tensor.name, spec.defaults)]
    names: dict[Source, set[str]] = {}
    for tensor in loaded:
        if architecture.applies_scale(tensor.name):
            names.setdefault(tensor.source, set()).add(tensor.name)
    return names


def _is_new_nvfp4(tensor: PlannedTensor) -> bool:
    return tensor.type == types.NVFP4 and not tensor.copied


def _measured(sources: Iterable[Source], run: Runner) -> dict[Source, tuple[float, ...]]:
    peaks = {source: np.zeros(source.matrices) for source in sources}
    jobs = (
        _Peak(source, start, stop) for source in peaks for start, stop in row_spans(source, types.F32, by_matrix=True)
    )
    for job, peak in run(jobs):
        own, matrix = peaks[job.source], job.start // job.source.matrix_rows
        own[matrix] = np.fmax(own[matrix], peak)  # NaN is reported when it is encoded
    return {source: tuple(scale_for([peak]) for peak in own) for source, own in peaks.items()}
