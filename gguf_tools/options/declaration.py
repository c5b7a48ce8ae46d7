"""Declare an option once, as a field of a frozen dataclass. Its keyword, its flag and its recipe key all follow."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

Options = TypeVar("Options")


def _as_given(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Declaration:
    """How one option is given. `option` documents the fields."""

    name: str
    default: Any
    help: str | None
    flags: tuple[str, ...]
    from_text: Callable[[Any], Any]
    parse: Callable[[Any], Any]
    recipe_type: Any
    click_settings: Mapping[str, Any]


def option(
    default: Any,
    help: str | None,
    *,
    flags: tuple[str, ...] = (),
    from_text: Callable[[Any], Any] = _as_given,
    parse: Callable[[Any], Any] = _as_given,
    recipe_type: Any = None,
    **click_settings: Any,
) -> Any:
    """A dataclass field that is an option. The field's name is the keyword of the Python functions.

    `help` is for `--help`; with None there is no flag. The flag is spelled like the field unless `flags` says
    otherwise, and takes no value if the default is False. Other keywords, such as `metavar`, go to click.
    `from_text` turns what the command line gives into what a Python caller would pass. `parse` turns that into the
    field's value. Both raise `Error` for a bad value.
    With a `recipe_type`, recipes have a key of that name and type.
    """
    declaration = Declaration("", default, help, flags, from_text, parse, recipe_type, click_settings)
    return dataclasses.field(default_factory=lambda: default, metadata={Declaration: declaration})


def declarations(options: type) -> list[Declaration]:
    """The options of a class, with those of its bases."""
    return [dataclasses.replace(field.metadata[Declaration], name=field.name) for field in dataclasses.fields(options)]


def parse_options(options: type[Options], keywords: Mapping[str, Any]) -> Options:
    """Turn a caller's keyword arguments into a frozen object. None stands for the default.

    Raises `TypeError` for an unknown keyword, as any function would, and `Error` for a bad value.
    """
    declared = {declaration.name: declaration for declaration in declarations(options)}
    if unknown := keywords.keys() - declared.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return options(**{name: declared[name].parse(value) for name, value in keywords.items() if value is not None})
