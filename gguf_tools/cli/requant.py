"""The gguf-requant command."""

from typing import Any

import click

from .options import EXIT_CODES, SETTINGS, TYPES_HELP, parsed_by, type_list, writing_options
from .progress import showing_progress
from .terminal import exit_on_failure

_WORK = ("type", "tensor_type", "output_tensor", "token_embedding", "prec_a4", "override_kv", "split_max", "no_tensor")


@click.command("gguf-requant", context_settings=SETTINGS, epilog=f"{TYPES_HELP}\n\n{EXIT_CODES}")
@click.argument("source", metavar="IN.gguf")
@click.argument("output", metavar="[OUT.gguf]", required=False)
@click.option("--type", metavar="TYPE[,TYPE...]", callback=parsed_by(type_list), help="A plain type or a mix.")
@click.option("--include", multiple=True, metavar="PATTERN", help="Also choose these tensors. Repeatable.")
@click.option("--keep", multiple=True, metavar="PATTERN", help="Leave these tensors as they are. Repeatable.")
@click.option("--keep-quantized", is_flag=True, help="Leave tensors that are already quantized as they are.")
@click.option("--allow-requantize", is_flag=True, expose_value=False, help="The default; llama-quantize needs it.")
@click.option(
    "--profile",
    "profiles",
    multiple=True,
    metavar="NAME|FILE",
    help="Which tensors are matmul weights, such as llama.cpp-vision. Repeatable. Default: the built-in ones.",
)
@click.option("--keep-split", is_flag=True, help="Split the output as the input is split.")
@writing_options
def main(as_json: bool, verbose: bool, **options: Any) -> None:
    """Quantize a GGUF file. A plain type changes only the matmul weights, and all else is copied byte for byte.

    OUT.gguf may hold {ftype}; by default it is the input's name with the new type.
    """
    if not any(value for name, value in options.items() if name.startswith(_WORK)):
        raise click.UsageError("Missing option '--type'.")
    with exit_on_failure(verbose):
        from ..requant import requantize
        from .summary import show_reports

        with showing_progress() as progress:
            reports = requantize(type=list(options.pop("type") or []), **options, progress=progress)
        show_reports(reports, as_json=as_json, verbose=verbose)
