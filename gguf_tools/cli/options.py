"""Options that the commands share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ..codecs import encodable

F = TypeVar("F", bound=Callable[..., Any])

SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
EXIT_CODES = "Exit codes: 0 done, 1 refused or failed, 2 usage, 3 a quality check failed."


def type_choice(*extra: str) -> click.Choice[str]:
    return click.Choice([*extra, *(kind.name.lower() for kind in encodable())], case_sensitive=False)


def _parse_tags(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, bool]:
    tags: dict[str, bool] = {}
    for item in given:
        pattern, _, value = item.rpartition("=")
        if not pattern or value.lower() not in ("true", "false"):
            raise click.BadParameter(f"{item!r} is not PATTERN=true or PATTERN=false.")
        tags.pop(pattern, None)  # a repeated pattern takes its later place
        tags[pattern] = value.lower() == "true"
    return tags


def with_options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: functools.reduce(lambda decorated, option: option(decorated), reversed(options), command)


def common_options(command: F) -> F:
    return with_options(
        click.option("--threads", type=click.IntRange(min=1), metavar="N", help="Default: the cores available."),
        click.option("--json", "as_json", is_flag=True, help="Print the report as JSON."),
        click.option("--verbose", is_flag=True, help="Show more detail, and the traceback of a failure."),
        click.version_option(package_name="hf2gguf"),
    )(command)


def writing_options(command: F) -> F:
    return with_options(
        click.option(
            "--prec-a4",
            multiple=True,
            metavar="PATTERN=true|false",
            callback=_parse_tags,
            help="Allow or bar 4-bit activations for the matching FP4 tensors. Repeatable; a later pattern wins.",
        ),
        click.option("--dry-run", is_flag=True, help="Show each tensor's type, size and reason; write nothing."),
        common_options,
    )(command)
