"""Print a report."""

from collections import Counter

from ..report import Report
from .terminal import say, show_json, show_table, size_text

_ACTIVATIONS = {None: "-", True: "W4A4", False: "W4A8"}


def show_report(report: Report, *, as_json: bool, verbose: bool) -> None:
    for warning in report.warnings:
        say(f"warning: {warning}", stderr=True)
    if as_json:
        show_json(report)
        return
    if report.tensors and (verbose or report.dry_run):
        _show_tensors(report)
    _show_summary(report)


def _show_tensors(report: Report) -> None:
    rows = [
        (
            tensor.name,
            "x".join(map(str, tensor.shape)),
            tensor.source_type,
            tensor.type,
            size_text(tensor.size_bytes),
            _ACTIVATIONS[tensor.prec_a4],
            tensor.reason,
        )
        for tensor in report.tensors
    ]
    show_table(("tensor", "shape", "from", "type", "size", "activations", "reason"), rows)


def _show_summary(report: Report) -> None:
    size = size_text(report.size_bytes)
    if report.dry_run:
        say(f"Would write {report.output} ({size})")
    else:
        say(f"Wrote {report.output} ({size}) in {report.seconds:.1f} s")
    if report.tensors:
        kinds = Counter(tensor.type for tensor in report.tensors)
        say(f"  {report.parameters:,} weights at {report.bits_per_weight:.2f} bits per weight")
        say(f"  Tensors: {report.quantized} quantized, {report.fallback} fallen back, {report.kept} kept")
        say("  Types: " + ", ".join(f"{count} {name}" for name, count in kinds.most_common()))
    tags = Counter(tensor.prec_a4 for tensor in report.tensors if tensor.prec_a4 is not None)
    if tags:
        say(f"  FP4 activations: {tags[True]} tensors may use 4 bits (W4A4), {tags[False]} may not (W4A8)")
    if report.runtime_requirements:
        say("\n    - ".join(["  Needs a recent llama.cpp, for:", *report.runtime_requirements]))
