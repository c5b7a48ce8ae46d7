"""The gguf-requant command."""

from typing import Any

import click

from ..options import RequantOptions
from .options import EXIT_CODES, SETTINGS, TYPES_HELP, flags_of, parsed_by, reporting_flags, type_list
from .process import exit_on_failure
from .progress import showing_layers, showing_progress


@click.command("gguf-requant", context_settings=SETTINGS, epilog=f"{TYPES_HELP}\n\n{EXIT_CODES}")
@click.argument("source", metavar="IN.gguf")
@click.argument("output", metavar="[OUT.gguf]", required=False)
@click.option(
    "--type", metavar="TYPE[,TYPE...]", multiple=True, callback=parsed_by(type_list), help="A plain type or a mix."
)
@click.option("--allow-requantize", is_flag=True, expose_value=False, help="The default; llama-quantize needs it.")
@flags_of(RequantOptions)
@reporting_flags
def main(source: str, output: str | None, type: list[str] | None, as_json: bool, verbose: bool, **options: Any) -> None:
    """Quantize a GGUF file. A plain type changes only the matmul weights, and all else is copied byte for byte.

    OUT.gguf may hold {ftype}; by default it is the input's name with the new type.
    """
    with exit_on_failure(verbose):
        from ..requant import NothingToDo, requantize
        from .summary import show_reports

        try:
            with showing_progress() as progress, showing_layers() as layers:
                reports = requantize(
                    source, output, type=type or [], **options, progress=progress, layer_progress=layers
                )
        except NothingToDo:
            raise click.UsageError("Missing option '--type'.") from None
        show_reports(reports, as_json=as_json, verbose=verbose)
