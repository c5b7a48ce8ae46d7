"""The gguf-calibrate command."""

from pathlib import Path
from typing import Any

import click

from gguf_tools.cli.completion import files
from gguf_tools.cli.options import command, flags_of, reporting_flags
from gguf_tools.cli.process import exit_on_failure, warn
from gguf_tools.cli.progress import showing_layers
from gguf_tools.cli.terminal import say, show_json
from gguf_tools.common.errors import some
from gguf_tools.options import SampleOptions

from ..options import SourceOptions
from .llama_imatrix import HELP, llama_imatrix_flags


@command("gguf-calibrate", HELP)
@click.argument("source", required=False, shell_complete=files)
@click.option("-m", "--model", metavar="SOURCE", shell_complete=files, help="Another way to give SOURCE.")
@click.option(
    "--text",
    "-f",
    "--file",
    "text",
    metavar="builtin|FILE|self",
    shell_complete=files,
    help="The built-in corpus, text like that which the model will see, or `self` for text that it generates.",
)
@click.option(
    "--in-file",
    "in_files",
    multiple=True,
    metavar="FILE",
    shell_complete=files,
    help="Add this matrix to the result. Repeatable. With no SOURCE, the matrices are only merged.",
)
@click.option(
    "-o",
    "--output",
    "--output-file",
    default="imatrix.gguf",
    metavar="FILE",
    shell_complete=files,
    show_default=True,
    help="A file is replaced only if this names it.",
)
@click.option(
    "--output-format", type=click.Choice(["gguf", "dat"]), default="gguf", help="dat is the legacy one. Default: gguf."
)
@click.option("--chunks", type=click.IntRange(min=-1), metavar="N", help="The most chunks to run. Default: all, or -1.")
@click.option(
    "--from-chunk", "--chunk", type=click.IntRange(min=0), default=0, metavar="N", help="Skip the text's first chunks."
)
@click.option(
    "--context",
    "-c",
    "--ctx-size",
    type=click.IntRange(min=2),
    metavar="N",
    help="The tokens in a chunk. Default: 512.",
)
@click.option("--process-output", is_flag=True, help="Cover the output head too.")
@click.option(
    "--resume", is_flag=True, help="Record each finished layer, and go on from what an interrupted run recorded."
)
@flags_of(SourceOptions)
@flags_of(SampleOptions, "device")
@click.option("--threads", "-t", type=click.IntRange(min=-1), metavar="N", help="Default: the cores available, or -1.")
@llama_imatrix_flags
@reporting_flags
def main(model: str | None, gpu_layers: str | None, as_json: bool, verbose: bool, **options: Any) -> None:
    """Write an importance matrix for --imatrix and for llama-quantize.

    SOURCE is a folder, a Hub id or a GGUF file.
    """
    if model and options["source"]:
        raise click.UsageError("Give either SOURCE or --model, not both.")
    options["source"] = model or options["source"]
    if options["source"] is None and (options["text"] or not options["in_files"]):
        raise click.UsageError("Missing argument 'SOURCE'.")
    if options["source"] is not None and not options["text"]:
        raise click.UsageError("Missing option '--text'. Give `builtin`, a file, or `self` for generated text.")
    for name in ("chunks", "threads"):
        if options[name] == 0:
            raise click.UsageError(f"--{name} cannot be 0. Give 1 or more, or -1 for all.")
        options[name] = None if options[name] == -1 else options[name]
    if gpu_layers == "0" and options["device"] == "auto":
        options["device"] = "cpu"
    if click.get_current_context().get_parameter_source("output") is click.core.ParameterSource.DEFAULT:
        del options["output"]
    options["in_files"] = [name for given in options["in_files"] for name in _listed(given)]
    with exit_on_failure(verbose):
        from ..api.calibrate import calibrate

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


def _listed(given: str) -> list[str]:
    """llama-imatrix takes several files with commas between them."""
    return [given] if Path(given).exists() else given.split(",")
