"""The gguf-check command."""

import sys
from typing import TYPE_CHECKING, Any

import click

from ..common.sizes import size_text
from ..options import CopyOptions
from .completion import files
from .options import command, flags_of, reporting_flags
from .process import CHECK_FAILED, exit_on_failure
from .tables import like_layers, show_accepted, show_requirements, show_table, show_transform, wrapped
from .terminal import say, show_json

if TYPE_CHECKING:
    from ..checking.report import CheckReport, Difference, RoleSize

_ITEMS_SHOWN, _CHARACTERS_SHOWN = 4, 120


@command("gguf-check")
@click.argument("file", metavar="FILE.gguf", shell_complete=files)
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
@click.option(
    "--diff",
    metavar="OTHER.gguf",
    shell_complete=files,
    help="List differing metadata, and each tensor's relative error.",
)
@click.option(
    "--text-model",
    metavar="MODEL.gguf",
    shell_complete=files,
    help="Fail a projector, adapter, MTP head or draft model that does not fit it.",
)
@click.option("--list-keys", is_flag=True, help="List every key. Long values are shortened, but not with --json.")
@click.option("--list-tensors", is_flag=True, help="List every tensor.")
@flags_of(CopyOptions, "threads")
@reporting_flags
def main(as_json: bool, verbose: bool, **options: Any) -> None:
    """Show what a GGUF file holds, and fail on what a runtime would refuse or misread."""
    with exit_on_failure(verbose):
        from ..checking.check import check

        report = check(**options)
        if as_json:
            show_json(report)
        else:
            _show(report, verbose)
    sys.exit(0 if report.passed else CHECK_FAILED)


def _show_model(report: "CheckReport") -> None:
    parts = f" in {report.parts} parts" if report.parts > 1 else ""
    weights = f"{report.parameters:,} weights at {report.bits_per_weight:.2f} bits per weight"
    say(f"{report.file}: {report.name or 'unnamed'}, architecture {report.architecture or 'not stated'}")
    say(f"  {size_text(report.size_bytes)}{parts}; {weights}")
    if tokenizer := report.tokenizer:
        template = "a chat template" if tokenizer.has_chat_template else "no chat template"
        say(f"  Tokenizer: {tokenizer.model}, pre-tokenizer {tokenizer.pre}, {tokenizer.tokens:,} tokens, {template}")
    if report.transform:
        show_transform(report.transform)
    if report.runtime_requirements:
        show_requirements(report.runtime_requirements)
    else:
        say("  Needs no recent runtime feature")
    show_accepted(report.accepted)
    say("")


def _role_row(role: "RoleSize") -> tuple[object, ...]:
    size, bits = size_text(role.size_bytes), f"{role.bits_per_weight:.2f}"
    return role.role, role.tensors, f"{role.parameters:,}", size, bits, " ".join(role.types)


def _show(report: "CheckReport", verbose: bool) -> None:
    from ..runtimes.backends import READ_IN, by_outcome, percent  # --help does not wait for numpy

    if report.parts:
        _show_model(report)
    show_table(("role", "tensors", "weights", "size", "bits", "types"), [_role_row(role) for role in report.roles])
    if report.backends:
        say(f"Back ends, by the source of llama.cpp {READ_IN.name}:")
        outcomes = [wrapped(f"{', '.join(names)}: {it}", "  ") for it, names in by_outcome(report.backends).items()]
        say("\n".join(outcomes) + "\n")
    if report.activations:
        say(f"Activations, with GPU {report.gpu} and MMQ precision {report.mmq_prec}:")
        say(f"  {percent(report.a4_share or 0)} of the layers' matmul work has 4-bit activations")
        named = [(it.name, (it.type, str(it.prec_a4).lower(), it.precision)) for it in report.activations]
        rows = [(name, count, *row) for name, count, row in like_layers(named, apart=verbose)]
        show_table(("FP4 tensor", "n", "type", "prec_a4", "activations"), rows)
    show_table(("key", "type", "value"), [(it.key, it.type, _shortened(it.value)) for it in report.keys or []])
    show_table(
        ("tensor", "shape", "type", "size"),
        [(it.name, "x".join(map(str, it.shape)), it.type, size_text(it.size_bytes)) for it in report.tensors or []],
    )
    if report.diff:
        _show_difference(report.diff)
    for problem in report.problems[:50]:
        say(f"problem: {problem}")
    for warning in report.warnings:
        say(f"warning: {warning}")
    if report.fits_text_model:
        say(f"It fits {report.text_model}.")
    if report.passed:
        say("Passed." if report.data_checked else "Passed; the tensors' values were not read.")
    elif report.fits_text_model is False:
        say(f"Failed: {len(report.problems)} found. Use it with the text model that it was made for.")
    else:
        say(f"Failed: {len(report.problems)} found. Download or convert the model again.")


def _shortened(value: Any) -> str:
    if isinstance(value, list) and len(value) > _ITEMS_SHOWN:
        return f"{len(value):,} items: {_shortened(value[:_ITEMS_SHOWN]).removesuffix(']')}, ...]"
    if isinstance(value, str) and len(value) > _CHARACTERS_SHOWN:
        return f"{len(value):,} characters: {value[:_CHARACTERS_SHOWN]!r}..."
    return f"{value:.7g}" if isinstance(value, float) else repr(value)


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
