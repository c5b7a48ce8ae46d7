"""Print a report."""

import shlex
from collections import Counter
from math import prod

from ..common.sizes import size_text
from ..container.types import Q8_0
from ..tensors.names import is_embedding
from ..writing.report import Report, TensorReport
from .process import warn
from .tables import like_layers, show_requirements, show_table, wrapped
from .terminal import say, show_json

_FLOATS = ("F32", "F16", "BF16")
_ACTIVATIONS = {None: "", True: " W4A4", False: " W4A8"}


def show_reports(reports: list[Report], *, as_json: bool, verbose: bool) -> None:
    """Print the warnings, then JSON or a summary of each output. A dry run has a table, and `verbose` every tensor."""
    warn(warning for report in reports for warning in report.warnings)
    if as_json:
        show_json(reports if len(reports) > 1 else reports[0])
        return
    for report in reports:
        if verbose or report.dry_run:
            _show_tensors(report, verbose)
        _show_summary(report)
        _show_modelfile(report)


def show_edit(report: Report, *, as_json: bool) -> None:
    """Print the warnings, then JSON or what was written, for a file whose tensors were only copied."""
    warn(report.warnings)
    if as_json:
        show_json(report)
        return
    if report.files:
        _show_outcome(report)
    _show_modelfile(report)


def _show_tensors(report: Report, verbose: bool) -> None:
    """Reasons are long and few, so each row has only the number of its own."""
    numbers = {reason: at for at, reason in enumerate(dict.fromkeys(each.reason for each in report.tensors), 1)}
    named = [
        (it.name, ("x".join(map(str, it.shape)), it.source_type, it.type, it.size_bytes, it.prec_a4, it.reason))
        for it in report.tensors
    ]
    rows = [
        (name, count, shape, source, kind + _ACTIVATIONS[tag], size_text(count * size), numbers[reason])
        for name, count, (shape, source, kind, size, tag, reason) in like_layers(named, apart=verbose)
    ]
    show_table(("tensor", "n", "shape", "from", "type", "size", "why"), rows)
    if numbers:
        say("\n".join(wrapped(f"{number}: {reason}") for reason, number in numbers.items()) + "\n")


def _show_outcome(report: Report) -> None:
    size = size_text(report.size_bytes) + (f" in {len(report.files)} parts" if len(report.files) > 1 else "")
    if report.dry_run:
        say(f"Would write {report.output} ({size})")
    else:
        say(f"Wrote {report.output} ({size}) in {report.seconds:.1f} s")
    for path in report.removed:
        say(f"  {'Would remove' if report.dry_run else 'Removed'} {path}")


def _show_modelfile(report: Report) -> None:
    if report.modelfile and report.dry_run:
        say(f"Would write {report.modelfile}")
    elif report.modelfile:
        say(f"Wrote {report.modelfile}, for: ollama create NAME -f {shlex.quote(report.modelfile)}")


def _show_summary(report: Report) -> None:
    _show_outcome(report)
    if report.tensors:
        kinds = Counter(tensor.type for tensor in report.tensors)
        say(f"  {report.parameters:,} weights at {report.bits_per_weight:.2f} bits per weight")
        if report.is_mix:
            say(f"  {report.file_type} is a mix: llama-quantize's type for each tensor, the embedding too")
        elif report.tensor_type_file:
            say(f"  The types that were picked are in {report.tensor_type_file}")
            if report.quantized_layers_file:
                say(f"  As a ModelOpt map, they are in {report.quantized_layers_file}")
        elif _is_plain_quantized(report):
            say("  A plain type, for every chosen tensor. --mix does as llama-quantize does.")
        say(f"  Tensors: {report.quantized} quantized, {report.fallback} fallen back, {report.kept} kept")
        say(wrapped("Types: " + ", ".join(f"{count} {name}" for name, count in kinds.most_common()), "  "))
        if not (report.is_mix or report.tensor_type_file):
            _compare_with_q8_0(report)
    tags = Counter(tensor.prec_a4 for tensor in report.tensors if tensor.prec_a4 is not None)
    if tags:
        say(f"  FP4 activations: {tags[True]} tensors may use 4 bits (W4A4), {tags[False]} may not (W4A8)")
    if report.runtime_requirements:
        show_requirements(report.runtime_requirements)


def _compare_with_q8_0(report: Report) -> None:
    """Say so if a type with fewer bits than Q8_0 saved nothing over it."""
    encoded = [it for it in report.tensors if it.action != "kept"]
    fallen_back = [it for it in encoded if it.action == "fallback" and it.type == Q8_0.name]
    if not fallen_back and all(it.size_bytes >= _size_as_q8_0(it) for it in encoded):
        return
    # A norm or a router is a float tensor in a Q8_0 file too.
    kept = [it for it in report.tensors if it.action == "kept" and len(it.shape) > 1]
    weights = encoded + [it for it in kept if it.type not in _FLOATS or is_embedding(it.name)]
    excess = sum(it.size_bytes - _size_as_q8_0(it) for it in weights)
    if excess < 0:
        return
    text = f"This file is no smaller than one with all weights as Q8_0 ({size_text(report.size_bytes - excess)})."
    if fallen_back:
        text += f" {len(fallen_back)} tensors have rows that the type's blocks do not divide: add --fallback nearest."
    if embedding := next((it for it in weights if is_embedding(it.name) and it.type in _FLOATS), None):
        text += f" The embedding is {embedding.type}: add --token-embedding-type q8_0."
    say(wrapped(f"{text} Or ask for a mix, such as q4_k_m.", "  "))


def _size_as_q8_0(tensor: TensorReport) -> int:
    return tensor.size_bytes if tensor.shape[-1] % Q8_0.block else Q8_0.bytes_for(prod(tensor.shape))


def _is_plain_quantized(report: Report) -> bool:
    is_encoded = any(tensor.type == report.file_type and tensor.action == "quantized" for tensor in report.tensors)
    return is_encoded and report.file_type not in _FLOATS
