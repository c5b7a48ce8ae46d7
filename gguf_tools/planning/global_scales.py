"""Give global scales to the weights that are encoded as NVFP4 or FP8."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ..container import types
from ..container.types import GgmlType
from ..runtimes.architectures import architecture_of, hyperparameter
from ..runtimes.mtp import is_skipped_by_default
from ..tensors.sources import Source, row_spans
from ..workers.threads import Runner
from .model_spec import Choice, ModelSpec
from .peaks import SCALED_TYPES, Magnitudes, ScalesOnDemand, measure_rows, scale_for
from .plan import PlannedTensor

_Form: TypeAlias = tuple[Source, GgmlType]  # each type has a scale of its own


@dataclass(frozen=True)
class _Measure:
    """The job that finds the magnitudes in some rows of one matrix."""

    source: Source
    kind: GgmlType
    start: int
    stop: int
    result_bytes: int = 24

    def __call__(self) -> Magnitudes:
        return measure_rows(self.source, self.start, self.stop, self.kind)


def with_global_scales(spec: ModelSpec, choices: Sequence[Choice], run: Runner | None) -> list[Choice]:
    """Give a global scale to each weight that is encoded as NVFP4 or FP8, where llama.cpp applies one.

    With `run` they are measured now, in a pass of their own. Without, nothing is read until a job needs a scale.
    """
    forms = weights_to_scale(spec, choices)
    scales: Mapping[_Form, tuple[float, ...] | ScalesOnDemand]
    scales = _measured(forms, run) if run else {form: ScalesOnDemand(*form) for form in forms}

    def scaled(tensor: PlannedTensor) -> PlannedTensor:
        form = tensor.source, tensor.type
        is_scaled = not tensor.copied and tensor.name in forms.get(form, ())
        return replace(tensor, divisors=scales[form]) if is_scaled else tensor

    return [{name: scaled(tensor) for name, tensor in choice.items()} for choice in choices]


def weights_to_scale(spec: ModelSpec, choices: Sequence[Choice]) -> dict[_Form, set[str]]:
    """The sources that get a new global scale in any of the choices, with their names. A transform makes another."""
    names: dict[_Form, set[str]] = {}
    for tensor in (tensor for choice in choices for tensor in choice.values()):
        if tensor.type in SCALED_TYPES and not tensor.copied and takes_scale(spec, tensor.name):
            names.setdefault((tensor.source, tensor.type), set()).add(tensor.name)
    return names


def takes_scale(spec: ModelSpec, name: str) -> bool:
    """Whether llama.cpp would load a global scale beside this weight, and apply it."""
    if hyperparameter(spec.metadata, "block_count") is None:  # the file is for another runtime
        return False
    is_loaded = not is_skipped_by_default(spec.metadata, name, spec.defaults)
    return is_loaded and architecture_of(spec.metadata).applies_scale(name)


def _measured(forms: Iterable[_Form], run: Runner) -> dict[_Form, tuple[float, ...]]:
    found: dict[_Form, list[list[Magnitudes]]] = {form: [[] for _ in range(form[0].matrices)] for form in forms}
    jobs = (
        _Measure(source, kind, *span) for source, kind in found for span in row_spans(source, types.F32, by_matrix=True)
    )
    for job, magnitudes in run(jobs):
        found[job.source, job.kind][job.start // job.source.matrix_rows].append(magnitudes)
    return {form: tuple(scale_for(parts, form[1]) for parts in matrices) for form, matrices in found.items()}
