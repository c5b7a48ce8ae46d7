"""The gguf-publish command."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from gguf_tools.cli.completion import files
from gguf_tools.cli.options import command, flags_of, reporting_flags
from gguf_tools.cli.process import CHECK_FAILED, FAILED, exit_on_failure, warn
from gguf_tools.cli.progress import showing_layers, showing_progress
from gguf_tools.cli.tables import show_table
from gguf_tools.cli.terminal import say, show_json
from gguf_tools.common.errors import Error
from gguf_tools.common.sizes import size_text
from gguf_tools.options import RunOptions, SampleOptions

from ..options import SourceOptions

if TYPE_CHECKING:
    from ..publishing.report import BuildReport, ModelReport, PublishReport

_HEADINGS = ("file", "size", "KL divergence", "state")


@command("gguf-publish")
@click.argument("recipe", metavar="RECIPE.toml", shell_complete=files)
@click.option(
    "--out",
    default="dist",
    show_default=True,
    metavar="FOLDER",
    shell_complete=files,
    help="Where the files are built.",
)
@click.option("--upload/--no-upload", default=True, help="Upload to the Hub (the default), or only build and check.")
@click.option("--dry-run", is_flag=True, help="Show what is current and what would be built; change nothing.")
@click.option(
    "--summary",
    type=click.File("a", encoding="utf-8"),
    metavar="FILE",
    shell_complete=files,
    help="Append a Markdown summary, as for a CI job.",
)
@click.option(
    "--runtimes",
    multiple=True,
    metavar="FOLDER",
    shell_complete=files,
    help="Test the files in the llama-server or the ollama of this folder. Repeatable. Default: those on PATH.",
)
@flags_of(SourceOptions, "remote")
@flags_of(SampleOptions, "device")
@flags_of(RunOptions, "threads", "scheduler")
@reporting_flags
def main(summary: TextIO | None, as_json: bool, verbose: bool, **options: Any) -> None:
    """Build, check and upload the models of a recipe. A rerun does only what is missing or stale."""
    with exit_on_failure(verbose):
        from ..publishing.inputs import is_input_of

        if summary and is_input_of(Path(options["recipe"]), Path(summary.name)):
            raise Error(f"The summary {summary.name} is also an input. Choose another name.")
        report = publish_and_show(summary, as_json=as_json, **options)
    sys.exit(exit_code(report))


def publish_and_show(summary: TextIO | None, *, as_json: bool, **options: Any) -> "PublishReport":
    """Call `publish` with the options, show each model as it ends, and write the summary."""
    from ..publishing.publish import publish

    show = partial(_show, dry_run=options["dry_run"], as_json=as_json)
    with showing_progress() as progress, showing_layers() as layers:
        report = publish(**options, progress=progress, layer_progress=layers, on_model=show)
    if as_json:
        show_json(report)
    if summary:
        summary.write(_markdown(report))
        summary.flush()
    return report


def exit_code(report: "PublishReport") -> int:
    """A model that could not be built or uploaded counts for more than one that failed a check."""
    outcomes = {model.outcome for model in report.models}
    return FAILED if "failed" in outcomes else CHECK_FAILED if "check failed" in outcomes else 0


def _ending(model: "ModelReport", dry_run: bool) -> str:
    if model.outcome != "done":
        return model.error or "a check failed, so nothing was uploaded"
    repo = f"the private {model.repo}" if model.private else model.repo
    if dry_run:
        return f"would be in {repo or model.folder}"
    if model.repo is None:
        return f"ready in {model.folder}"
    return f"released to {repo} as commit {model.commit[:12]}" if model.commit else f"{repo} is current"


def _removals(model: "ModelReport", dry_run: bool) -> list[str]:
    places = [(model.repo, model.removed_from_repo), (model.folder, model.removed_from_folder)]
    verb = "would remove" if dry_run else "removed"
    return [f"{verb} {name} from {place or 'the repository'}" for place, names in places for name in names]


def _row(build: "BuildReport", dry_run: bool) -> tuple[str, ...]:
    states = {
        "published": "current on the Hub",
        "built": "current on disk",
        "missing": "to build" if dry_run else "built",
    }
    if build.edited:
        states["missing"] = "to edit" if dry_run else "edited"
    if build.skipped:
        states["missing"] = "not built"
    divergence = "-" if build.mean_kld is None else f"{build.mean_kld:.3g}"
    return build.files[0], size_text(build.size_bytes), divergence, "FAILED" if build.problems else states[build.found]


def _show(model: "ModelReport", *, dry_run: bool, as_json: bool) -> None:
    from gguf_tools.cli.log import log

    warn(f"{model.name}: {warning}" for warning in model.warnings)
    for build in model.builds:
        for problem in build.problems:
            say(f"problem: {build.files[0]}: {problem}", stderr=True)
    if model.outcome != "done":
        log.error("%s: %s", model.name, _ending(model, dry_run))
    if not as_json and model.builds:
        say(f"{model.name}: {_ending(model, dry_run)}")
        show_table(_HEADINGS, [_row(build, dry_run) for build in model.builds])
    for line in [] if as_json else _removals(model, dry_run):
        say(f"{model.name}: {line}")


def _markdown(report: "PublishReport") -> str:
    from ..publishing.markdown import as_text, table

    lines = []
    for model in report.models:
        lines += [f"### {as_text(model.name)}", "", as_text(_ending(model, report.dry_run)), ""]
        if model.builds:
            lines += [table(_HEADINGS, [_row(build, report.dry_run) for build in model.builds]), ""]
        lines += [f"- {as_text(problem)}" for build in model.builds for problem in build.problems]
        lines += [f"- {as_text(line)}" for line in _removals(model, report.dry_run)]
    return "\n".join([*lines, ""])
