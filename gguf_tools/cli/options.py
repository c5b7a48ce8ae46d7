"""Options that the commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from ..codecs import encodable_type
from ..common.errors import Error
from ..common.sizes import byte_count
from ..options import key_override, type_patterns
from ..runtimes.targets import mix_names, plain_names, target_named

F = TypeVar("F", bound=Callable[..., Any])

SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
EXIT_CODES = "Exit codes: 0 done, 1 refused or failed, 2 usage, 3 a quality check failed."


TYPES_HELP = (
    f"Plain types: {', '.join(plain_names())}. "
    f"Mixes, with llama-quantize's type for each tensor, the token embedding too: {', '.join(mix_names())}. "
    "Several, with commas between and {ftype} in the output's name, are written from one read. "
    "A PATTERN is a glob for whole tensor names or, if no name matches that way, a regular expression."
)


def parsed_by(parse: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A callback that makes a usage error of ours."""

    def callback(_context: click.Context, _parameter: click.Parameter, given: Any) -> Any:
        try:
            return None if given is None else parse(given)
        except Error as error:
            raise click.BadParameter(str(error)) from error

    return callback


def type_list(given: str, also: tuple[str, ...] = ()) -> list[str]:
    names = [name.strip() for name in given.split(",")]
    return [name if name.lower() in also else target_named(name).name for name in names]


def _one_type(given: str) -> str:
    return encodable_type(given).name


def _typed_patterns(entries: tuple[str, ...]) -> dict[str, str]:
    return {pattern: _one_type(kind) for pattern, kind in type_patterns(entries).items()}


def _entries(given: str) -> list[str]:
    try:
        return Path(given[1:]).read_text(encoding="utf-8-sig").split() if given.startswith("@") else [given]
    except (OSError, ValueError) as error:
        raise click.BadParameter(f"Cannot read {given[1:]}: {error}") from error


def _parse_tags(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, bool]:
    tags: dict[str, bool] = {}
    for item in (line for entry in given for line in _entries(entry)):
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


def scheduler_option(command: F) -> F:
    return click.option("--scheduler", metavar="ADDRESS", help="Run the jobs on this Dask cluster.")(command)


def writing_options(command: F) -> F:
    one_type: dict[str, Any] = {"metavar": "TYPE", "callback": parsed_by(_one_type)}
    return with_options(
        click.option("--mix", is_flag=True, help="Take a plain type as llama-quantize's recipe of that name."),
        click.option("--pure", is_flag=True, help="Give every tensor of a mix its base type."),
        click.option("--imatrix", metavar="FILE", help="An importance matrix, in llama.cpp's GGUF or legacy format."),
        click.option(
            "--tensor-type",
            "tensor_types",
            multiple=True,
            metavar="PATTERN=TYPE",
            callback=parsed_by(_typed_patterns),
            help="A type for the matching weights. Repeatable; the first match wins.",
        ),
        click.option("--tensor-type-file", metavar="FILE", help="More PATTERN=TYPE entries."),
        click.option("--output-tensor-type", **one_type, help="A type for the output head."),
        click.option("--token-embedding-type", **one_type, help="A type for the token embedding."),
        click.option("--leave-output-tensor", is_flag=True, help="Do not quantize the output head."),
        click.option(
            "--fallback",
            type=click.Choice(["q8_0", "nearest", "error"], case_sensitive=False),
            help="For rows that a type's blocks do not divide. Default: q8_0, or nearest in a mix.",
        ),
        click.option(
            "--override-kv",
            multiple=True,
            metavar="KEY=TYPE:VALUE",
            callback=parsed_by(lambda entries: dict(map(key_override, entries))),
            help="Set a key; TYPE is int, float, bool or str. Repeatable.",
        ),
        click.option(
            "--split-max-size",
            metavar="SIZE",
            callback=parsed_by(lambda size: None if size == "0" else byte_count(size)),
            help="Split into files of at most this size, such as 500M or 48G.",
        ),
        click.option("--split-max-tensors", type=click.IntRange(min=0), metavar="N", help="Split by tensor count."),
        click.option("--no-tensor-first-split", is_flag=True, help="Put only the metadata in the first part."),
        click.option(
            "--prec-a4",
            multiple=True,
            metavar="PATTERN=true|false",
            callback=_parse_tags,
            help="Allow or bar 4-bit activations for the matching FP4 tensors. Repeatable; a later pattern wins. "
            "@FILE reads entries from a file.",
        ),
        click.option("--dry-run", is_flag=True, help="Show each tensor's type, size and reason; write nothing."),
        scheduler_option,
        common_options,
    )(command)
