"""The gguf-requant command."""

from typing import Any

import click

from .options import EXIT_CODES, SETTINGS, type_choice, writing_options
from .progress import showing_progress
from .terminal import exit_on_failure


@click.command("gguf-requant", context_settings=SETTINGS, epilog=EXIT_CODES)
@click.argument("source", metavar="IN.gguf")
@click.argument("output", metavar="[OUT.gguf]", required=False)
@click.option("--type", type=type_choice(), help="The type for every chosen tensor.")
@click.option("--include", multiple=True, metavar="PATTERN", help="Also choose these tensors. Repeatable.")
@click.option("--keep", multiple=True, metavar="PATTERN", help="Leave these tensors as they are. Repeatable.")
@click.option("--keep-quantized", is_flag=True, help="Leave tensors that are already quantized as they are.")
@writing_options
def main(as_json: bool, verbose: bool, **options: Any) -> None:
    """Quantize the matmul weights of a GGUF file, and copy all else byte for byte.

    OUT.gguf may hold {ftype}; by default it is the input's name with the new type. A PATTERN is a glob for whole
    tensor names or, if no name matches that way, a regular expression.
    """
    if options["type"] is None and not options["prec_a4"]:
        raise click.UsageError("Missing option '--type'.")
    with exit_on_failure(verbose):
        from ..requant import requantize
        from .summary import show_report

        with showing_progress() as progress:
            report = requantize(**options, progress=progress)
        show_report(report, as_json=as_json, verbose=verbose)
