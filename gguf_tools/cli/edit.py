"""The gguf-edit command."""

from typing import Any

import click

from ..common.errors import NothingToDo
from ..options import EditOptions
from .completion import files
from .options import command, flags_of, no_effect, reporting_flags
from .process import exit_on_failure
from .progress import showing_progress


@command("gguf-edit")
@click.argument("source", metavar="IN.gguf", shell_complete=files)
@click.argument("output", metavar="[OUT.gguf]", required=False, shell_complete=files)
@flags_of(EditOptions)
@no_effect("--force", "it never asks, and never skips its check.")
@reporting_flags
def main(as_json: bool, verbose: bool, **options: Any) -> None:
    """Change the metadata of a GGUF file, or split or merge it. The tensors are copied as they are.

    With no OUT.gguf, the file is replaced, once the result is complete and has passed its check. --modelfile
    alone leaves it as it is.
    """
    with exit_on_failure(verbose):
        from ..editing.edit import edit
        from .summary import show_edit

        try:
            with showing_progress() as progress:
                report = edit(**options, progress=progress)
        except NothingToDo as error:
            raise click.UsageError(str(error)) from None
        show_edit(report, as_json=as_json)
