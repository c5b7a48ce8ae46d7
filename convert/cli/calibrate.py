"""The gguf-calibrate command."""

from typing import Any

import click

from gguf_tools.cli.options import EXIT_CODES, SETTINGS, flags_of, reporting_flags
from gguf_tools.cli.process import exit_on_failure, warn
from gguf_tools.cli.progress import showing_layers
from gguf_tools.cli.terminal import say, show_json
from gguf_tools.common.errors import some
from gguf_tools.options import SampleOptions, ThreadOptions

from ..options import SourceOptions


@click.command("gguf-calibrate", context_settings=SETTINGS, epilog=EXIT_CODES)
@click.argument("source", required=False)
@click.option(
    "--text", metavar="FILE|self", help="Text like that which the model will see, or `self` for text that it generates."
)
@click.option(
    "--in-file",
    "in_files",
    multiple=True,
    metavar="FILE",
    help="Add this matrix to the result. Repeatable. With no SOURCE, the matrices are only merged.",
)
@click.option("-o", "--output", default="imatrix.gguf", show_default=True, metavar="FILE")
@click.option("--process-output", is_flag=True, help="Cover the output head too.")
@click.option(
    "--resume", is_flag=True, help="Record each finished layer, and go on from what an interrupted run recorded."
)
@flags_of(SourceOptions)
@flags_of(SampleOptions)
@flags_of(ThreadOptions)
@reporting_flags
def main(as_json: bool, verbose: bool, **options: Any) -> None:
    """Write an importance matrix for --imatrix and for llama-quantize.

    SOURCE is a folder, a Hub id or a GGUF file.
    """
    if options["source"] is None and (options["text"] or not options["in_files"]):
        raise click.UsageError("Missing argument 'SOURCE'.")
    if options["source"] is not None and not options["text"]:
        raise click.UsageError("Missing option '--text'. Give a file, or `self` for text that the model generates.")
    with exit_on_failure(verbose):
        from ..calibration import calibrate

        with showing_layers() as progress:
            report = calibrate(**options, progress=progress)
        warn(report.warnings)
        warn(
            f"{name}: no token reached the experts {some(map(str, experts), 12)}. Give more text, of more kinds."
            for name, experts in report.unrouted_experts.items()
        )
        if as_json:
            show_json(report)
        else:
            say(f"Wrote {report.output} in {report.seconds:.1f} s")
            where = f", on {report.device}" if report.device else ""
            say(f"  {report.entries} weights, {report.tokens:,} tokens in {report.chunks} chunks{where}")
