"""What a run did, or with `dry_run` would do. `--json` prints it, and `schemas/report.json` describes it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from ..common.diagnostics import Diagnostic
from ..common.records import Record, readable, warning_fields
from ..planning.plan import PlannedModel, PlannedTensor
from ..planning.reasons import Action
from ..runtimes.architectures import architecture_name
from ..runtimes.precision import read_tags
from ..runtimes.requirements import requirements


class TensorReport(Record):
    """One tensor of the output."""

    name: str
    shape: list[int] = Field(description="In PyTorch's order: the row length comes last.")
    source_type: str = Field(description="Its format in the input.")
    type: str = Field(description="Its ggml type in the output.")
    size_bytes: int
    action: Literal["quantized", "fallback", "kept"] = Field(
        description="quantized: encoded as asked. fallback: encoded as another type. kept: its values are unchanged."
    )
    prec_a4: bool | None = Field(description="Whether its matmul may use 4-bit activations; null unless it is FP4.")
    reason: str


class Report(Record):
    """The result of hf2gguf or gguf-requant. For several types, --json prints an array of these."""

    schema_version: Literal[1] = 1
    source: str
    output: str = Field(description="The file to load: the first part, if there are several.")
    files: list[str] = Field(description="The GGUF files; none if gguf-edit wrote only a Modelfile.")
    removed: list[str] = Field([], description="The files that went: an earlier output's, or an edited model's.")
    dry_run: bool
    architecture: str | None
    file_type: str | None = Field(description="The type that names the file; null if it holds no weights.")
    is_mix: bool = Field(description="Whether it follows a recipe of llama-quantize, which covers the embedding too.")
    size_bytes: int = Field(description="Of all the files.")
    parameters: int = Field(description="The number of weights, not counting scale tensors.")
    bits_per_weight: float = Field(description="All tensor data, scales included, over `parameters`.")
    quantized: int
    fallback: int
    kept: int
    runtime_requirements: list[str] = Field(description="Why the file needs a recent llama.cpp; empty if it does not.")
    warnings: list[str]
    diagnostics: list[Diagnostic] = Field([], description="The warnings, with their codes and subjects.")
    tensor_type_file: str | None = Field(None, description="Where the types picked for a target size were written.")
    quantized_layers_file: str | None = Field(None, description="Where those were written as a ModelOpt map.")
    modelfile: str | None = Field(None, description="The Modelfile for `ollama create`, if one was asked for.")
    seconds: float
    tensors: list[TensorReport]


def report_of(
    model: PlannedModel, source: str, *, dry_run: bool, seconds: float, removed: Sequence[Path] = ()
) -> Report:
    """Describe one output. `source` is the input as the user gave it."""
    plan, parts = model.plan, model.parts
    tags = read_tags(plan.metadata)
    actions = Counter(tensor.action for tensor in plan.tensors)
    parameters = plan.parameters
    architecture = architecture_name(plan.metadata)
    needs = requirements(plan.metadata, ((tensor.name, tensor.type) for tensor in plan.tensors))
    tensors = [
        TensorReport(
            name=readable(tensor.name),
            shape=list(tensor.source.shape),
            source_type=tensor.source.stored_as,
            type=tensor.type.name,
            size_bytes=tensor.size,
            action=tensor.action.value,
            prec_a4=tags.get(tensor.name, True) if tensor.type.is_fp4 else None,
            reason=readable(_explained(tensor)),
        )
        for tensor in plan.tensors
    ]
    return Report(
        source=readable(source),
        output=readable(str(next(iter(parts)))),
        files=[readable(str(path)) for path in parts],
        removed=[readable(str(path)) for path in removed],
        dry_run=dry_run,
        architecture=architecture and readable(architecture),
        file_type=plan.file_type,
        is_mix=plan.is_mix,
        size_bytes=sum(part.size for part in parts.values()),
        parameters=parameters,
        bits_per_weight=8 * sum(tensor.size for tensor in plan.tensors) / max(parameters, 1),
        quantized=actions[Action.QUANTIZED],
        fallback=actions[Action.FALLBACK],
        kept=actions[Action.KEPT],
        runtime_requirements=list(map(readable, needs)),
        **warning_fields(plan.warnings),
        seconds=round(seconds, 3),
        tensors=tensors,
    )


def _explained(tensor: PlannedTensor) -> str:
    return f"{tensor.reason}; calibrated" if tensor.encoded else str(tensor.reason)
