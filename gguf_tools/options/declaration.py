"""Declare an option once, as a field of a frozen class. Its keyword, its flag and its recipe key all follow."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform


class Declaration(NamedTuple):
    """How one option is given. `option` documents the fields."""

    name: str
    default: Any
    help: str | None
    flags: tuple[str, ...]
    from_text: Callable[[Any], Any]
    parse: Callable[[Any], Any]
    recipe_type: Any
    click_settings: Mapping[str, Any]


def _as_given(value: Any) -> Any:
    return value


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
    """A field that is an option. The field's name is the keyword of the Python functions.

    `help` is for `--help`; with None there is no flag. The flag is spelled like the field unless `flags` says
    otherwise, and takes no value if the default is False. Other keywords, such as `metavar`, go to click.
    `from_text` turns what the command line gives into what a Python caller would pass. `parse` turns that into the
    field's value. Both raise `Error` for a bad value.
    With a `recipe_type`, recipes have a key of that name and type.
    """
    return Declaration("", default, help, flags, from_text, parse, recipe_type, click_settings)


# It acts as a frozen dataclass. Real ones compile several methods each, which would slow `--help` by a fifth.
@dataclass_transform(kw_only_default=True, frozen_default=True)
class Options:
    """The base of every class of options. It is made from parsed values, by keyword, and cannot be changed."""

    def __init__(self, **values: Any) -> None:
        defaults = {declaration.name: declaration.default for declaration in declarations(type(self))}
        if unknown := values.keys() - defaults.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        vars(self).update(defaults | values)
        self.check()

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{name} is frozen")

    def check(self) -> None:
        """Raise `Error` if the options contradict each other. A subclass calls this of its bases too."""

    def replace(self, **changes: Any) -> Self:
        """A copy with some parsed values changed."""
        return type(self)(**vars(self) | changes)


SomeOptions = TypeVar("SomeOptions", bound=Options)


def declarations(options: type[Options]) -> list[Declaration]:
    """The options of a class. Those of its last base come first."""
    return [
        field._replace(name=name)
        for base in reversed(options.__mro__)
        for name, field in vars(base).items()
        if isinstance(field, Declaration)
    ]


def parse_options(options: type[SomeOptions], keywords: Mapping[str, Any]) -> SomeOptions:
    """Turn a caller's keyword arguments into a frozen object. None stands for the default.

    Raises `TypeError` for an unknown keyword, as any function would, and `Error` for a bad value.
    """
    parsed = dict(keywords)
    for declaration in declarations(options):
        given = parsed.pop(declaration.name, None)
        if given is not None:
            parsed[declaration.name] = declaration.parse(given)
    return options(**parsed)


def flag_of(declaration: Declaration) -> str:
    """The usual spelling of an option's flag."""
    return declaration.flags[0] if declaration.flags else "--" + declaration.name.replace("_", "-")
