"""The hf2gguf command."""

from typing import Any

import click

from gguf_tools.cli.options import EXIT_CODES, SETTINGS, TYPES_HELP, parsed_by, type_list, writing_options
from gguf_tools.cli.progress import showing_layers, showing_progress
from gguf_tools.cli.terminal import exit_on_failure, say
from gguf_tools.common.sizes import byte_count

from .options import running_options, source_options


def _print_models(context: click.Context, _parameter: click.Parameter, wanted: bool) -> None:
    if wanted:
        from ..architectures import supported_models

        say("\n".join(supported_models()))
        context.exit()


@click.command("hf2gguf", context_settings=SETTINGS, epilog=f"{TYPES_HELP}\n\n{EXIT_CODES}")
@click.argument("source")
@click.argument("output", metavar="[OUT.gguf]", required=False)
@click.option("--outfile", metavar="PATH", help="Another way to give OUT.gguf.")
@click.option(
    "--outtype",
    metavar="TYPE[,TYPE...]",
    default="auto",
    callback=parsed_by(lambda given: type_list(given, also=("auto",))),
    help="A plain type or a mix, for the weights stored as floats, the embedding too. auto keeps 16 bits.",
)
@click.option("--requantize", "--allow-requantize", is_flag=True, help="Apply --outtype to packed weights too.")
@click.option("--fp8-as-q8", is_flag=True, help="Write FP8 as Q8_0, and drop KV-cache scales, for older runtimes.")
@click.option(
    "--calibrate", metavar="TEXT", help="Quantize with error feedback, from the model's activations on this file."
)
@click.option(
    "--target-size",
    metavar="SIZE",
    callback=parsed_by(byte_count),
    help="Pick the types for the least divergence within this size, such as 4.5GB.",
)
@click.option(
    "--target-bpw", type=click.FloatRange(1, 32), metavar="BITS", help="Likewise, within these bits per weight."
)
@running_options("64")
@source_options
@click.option("--model-name", metavar="NAME", help="The model's name in the file.")
@click.option("--metadata", metavar="FILE", help="JSON with general.* keys that replace the model card's.")
@click.option("--vocab-only", is_flag=True, help="Write the tokenizer and the metadata, and no tensors.")
@click.option("--pre-tokenizer", metavar="NAME", help="Name llama.cpp's splitter, if it is not recognised.")
@click.option("--drop-extra-tokens", is_flag=True, help="Leave out added tokens that have no embedding row.")
@click.option(
    "--print-supported-models",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_models,
    help="List the model classes, and exit.",
)
@writing_options
def main(
    output: str | None, outfile: str | None, outtype: list[str], as_json: bool, verbose: bool, **options: Any
) -> None:
    """Convert a Hugging Face checkpoint to GGUF. SOURCE is a folder or a Hub id.

    OUT.gguf may hold {ftype}, or be a folder; by default the file is named after the model.
    """
    if output and outfile:
        raise click.UsageError("Give either OUT.gguf or --outfile, not both.")
    with exit_on_failure(verbose):
        from gguf_tools.cli.summary import show_reports

        from ..conversion import convert

        with showing_progress() as progress, showing_layers() as layers:
            reports = convert(
                output=output or outfile, outtype=outtype, **options, progress=progress, layer_progress=layers
            )
        show_reports(reports, as_json=as_json, verbose=verbose)
