"""The gguf-check command."""

import sys
from typing import TYPE_CHECKING, Any

import click

from ..common.sizes import size_text
from .options import EXIT_CODES, SETTINGS, common_options
from .terminal import CHECK_FAILED, exit_on_failure, say, show_json, show_table

if TYPE_CHECKING:
    from ..checking.report import CheckReport, Difference


@click.command("gguf-check", context_settings=SETTINGS, epilog=EXIT_CODES)
@click.argument("file", metavar="FILE.gguf")
@click.option("--data/--no-data", default=True, help="Read every tensor (the default), or the header alone.")
@click.option(
    "--gpu",
    type=click.Choice(["blackwell", "other"], case_sensitive=False),
    default="blackwell",
    show_default=True,
    help="The GPU to show activation precision for.",
)
@click.option(
    "--mmq-prec",
    type=click.Choice(["auto", "q4", "q8"], case_sensitive=False),
    help="The runtime's override of the tags. Default: GGML_CUDA_MMQ_PREC, else auto.",
)
@click.option("--diff", metavar="OTHER.gguf", help="List differing metadata, and each tensor's relative error.")
@common_options
def main(as_json: bool, verbose: bool, **options: Any) -> None:
    """Show what a GGUF file holds, and fail on what a runtime would refuse or misread."""
    with exit_on_failure(verbose):
        from ..checking.check import check

        report = check(**options)
        if as_json:
            show_json(report)
        else:
            _show(report)
    sys.exit(0 if report.passed else CHECK_FAILED)


def _show(report: "CheckReport") -> None:
    if report.parts:
        parts = f" in {report.parts} parts" if report.parts > 1 else ""
        say(f"{report.file}: {report.name or 'unnamed'}, architecture {report.architecture or 'not stated'}")
        weights = f"{report.parameters:,} weights at {report.bits_per_weight:.2f} bits per weight"
        say(f"  {size_text(report.size_bytes)}{parts}; {weights}")
        if words := report.tokenizer:
            template = f"{'a' if words.has_chat_template else 'no'} chat template"
            say(f"  Tokenizer: {words.model}, pre-tokenizer {words.pre}, {words.tokens:,} tokens, {template}")
        needs = report.runtime_requirements
        say(
            "\n    - ".join(["  Needs a recent llama.cpp, for:", *needs])
            if needs
            else "  Needs no recent runtime feature"
        )
        say("")
    show_table(
        ("role", "tensors", "weights", "size", "bits", "types"),
        [
            (
                it.role,
                it.tensors,
                f"{it.parameters:,}",
                size_text(it.size_bytes),
                f"{it.bits_per_weight:.2f}",
                " ".join(it.types),
            )
            for it in report.roles
        ],
    )
    show_table(
        ("FP4 tensor", "type", "prec_a4", f"activations (GPU {report.gpu}, MMQ precision {report.mmq_prec})"),
        [(it.name, it.type, str(it.prec_a4).lower(), it.precision) for it in report.activations],
    )
    if report.diff:
        _show_difference(report.diff)
    for problem in report.problems[:50]:
        say(f"problem: {problem}")
    if report.passed:
        say("Passed." if report.data_checked else "Passed; the tensors' values were not read.")
    else:
        say(f"Failed: {len(report.problems)} found. Download or convert the model again.")


def _show_difference(difference: "Difference") -> None:
    show_table(
        ("key", "this file", difference.other),
        [(it.key, it.value or "-", it.other_value or "-") for it in difference.metadata],
    )
    show_table(
        ("tensor", "type", "other type", "relative error"),
        [
            (it.name, it.type or "-", it.other_type or "-", it.note or f"{it.relative_error:.4g}")
            for it in difference.tensors
        ],
    )
