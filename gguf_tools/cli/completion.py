"""Shell completion. click does the work; it only has to be told which values are paths and which are types."""

from typing import TYPE_CHECKING

import click

from ..runtimes.targets import mix_names, plain_names

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

SHELLS = ("bash", "zsh", "fish")


def files(context: click.Context, parameter: click.Parameter, begun: str) -> list["CompletionItem"]:
    """Leave it to the shell to offer files and folders."""
    return click.Path().shell_complete(context, parameter, begun)


def type_names(_context: click.Context, _parameter: click.Parameter, begun: str) -> list[str]:
    """The types that could end a list with commas."""
    before, comma, last = begun.rpartition(",")
    return [before + comma + name for name in (*plain_names(), *mix_names()) if name.startswith(last.lower())]


def print_script(context: click.Context, _parameter: click.Parameter, shell: str | None) -> None:
    """The callback of `--completion`."""
    if shell:
        from click.shell_completion import shell_complete

        name = str(context.command.name)
        variable = f"_{name.replace('-', '_').upper()}_COMPLETE"
        context.exit(shell_complete(context.command, {}, name, variable, f"{shell}_source"))
