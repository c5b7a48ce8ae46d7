"""Make the flags of a command from the declarations of its options."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import click

from ..common.errors import Error
from ..options.declaration import Declaration, Options, declarations, flag_of
from ..runtimes.targets import mix_names, plain_names, target_named
from .completion import SHELLS, files, print_script, type_names
from .process import exit_on_failure

Command = TypeVar("Command", bound=Callable[..., Any])

_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
_UNBREAKABLE_HYPHEN = "\u2011"
_EXIT_CODES = "Exit codes: 0 done, 1 refused or failed, 2 usage, 3 a quality check failed."
TYPES_HELP = (
    f"Plain types: {', '.join(plain_names())}. "
    f"Mixes, with llama-quantize's type for each tensor, the token embedding too: {', '.join(mix_names())}. "
    "Several, with commas between and {ftype} in the output's name, are written from one read. "
    "A PATTERN is a glob for whole tensor names or, if no name matches that way, a regular expression."
)


class _Help(click.HelpFormatter):
    """click would break a line within a flag or a command's name, at its hyphen."""

    def write_text(self, text: str) -> None:
        super().write_text(text.replace("-", _UNBREAKABLE_HYPHEN))

    def write_dl(self, rows: Iterable[tuple[str, str]], col_max: int = 30, col_spacing: int = 2) -> None:
        super().write_dl([(term, text.replace("-", _UNBREAKABLE_HYPHEN)) for term, text in rows], col_max, col_spacing)

    def getvalue(self) -> str:
        return super().getvalue().replace(_UNBREAKABLE_HYPHEN, "-")


class _Context(click.Context):
    formatter_class = _Help


class _Command(click.Command):
    context_class = _Context


def command(name: str, *notes: str) -> Callable[[Callable[..., Any]], click.Command]:
    """Make a function one of our commands. Its help ends with the `notes`, and the exit codes."""
    return click.command(name, cls=_Command, context_settings=_SETTINGS, epilog="\n\n".join([*notes, _EXIT_CODES]))


def parsed_by(parse: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A callback for click that parses a flag's value, and turns our `Error` into a usage error."""

    def callback(_context: click.Context, _parameter: click.Parameter, given: Any) -> Any:
        try:
            return None if given is None else parse(given)
        except Error as error:
            raise click.BadParameter(str(error)) from error

    return callback


def type_list(given: Sequence[str], also: tuple[str, ...] = ()) -> list[str]:
    """The types of a repeated flag, split at commas. Raises `Error` for one that is neither a type nor in `also`."""
    names = [name.strip() for value in given for name in value.split(",")]
    return [name if name.lower() in also else target_named(name).name for name in names]


def flags_of(options: type[Options], *only: str) -> Callable[[Command], Command]:
    """Give a command the flags of a class of options, or `only` some. It gets each as the Python functions take it."""

    def decorate(command: Command) -> Command:
        for declaration in reversed(declarations(options)):
            if declaration.help is not None and (not only or declaration.name in only):
                command = _flag(declaration)(command)
        return command

    return decorate


def _flag(declaration: Declaration) -> Callable[[Command], Command]:
    def checked(text: Any) -> Any:
        if text == ():  # a repeatable flag that was not given
            return None
        value = declaration.from_text(text)
        declaration.parse(value)  # so that a bad value is a usage error, before any work
        return value

    settings = dict(declaration.click_settings)
    if declaration.default is False:
        settings["is_flag"] = True
    elif isinstance(declaration.default, str):
        settings["default"] = declaration.default
    metavar = settings.get("metavar", "")
    if metavar in ("FILE", "SOURCE", "TEXT|builtin|self", "NAME|FILE"):
        settings["shell_complete"] = files
    elif metavar.startswith("TYPE"):
        settings["shell_complete"] = type_names
    spellings = declaration.flags or (flag_of(declaration),)
    return click.option(*spellings, declaration.name, help=declaration.help, callback=parsed_by(checked), **settings)


def no_effect(flag: str, reason: str, **settings: Any) -> Callable[[Command], Command]:
    """A flag of one of llama.cpp's tools that is taken and ignored. With no `settings` for click, it is a switch."""
    return click.option(flag, expose_value=False, help=f"No effect: {reason}", **settings or {"is_flag": True})


def refused(flag: str, reason: str, message: str) -> Callable[[Command], Command]:
    """A switch of one of llama.cpp's tools that ends the command as a refusal with this message."""

    def refuse(context: click.Context, _parameter: click.Parameter, is_given: bool) -> None:
        if is_given and not context.resilient_parsing:
            with exit_on_failure(verbose=False):
                raise Error(message)

    return click.option(flag, is_flag=True, expose_value=False, callback=refuse, help=f"Refused: {reason}")


def reporting_flags(command: Command) -> Command:
    """Give a command `--json`, `--verbose`, `--completion` and `--version`."""
    command = click.version_option(package_name="hf2gguf")(command)
    command = click.option(
        "--completion",
        type=click.Choice(SHELLS),
        is_eager=True,
        expose_value=False,
        callback=print_script,
        help="Print the script that makes a shell complete this command, and exit.",
    )(command)
    command = click.option(
        "--verbose", is_flag=True, help="Show each step and each tensor, and the traceback of a failure."
    )(command)
    return click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")(command)
