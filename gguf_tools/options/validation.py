"""Hold the arguments of a public function to its annotations, before it does any work."""

import inspect
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, InstanceOf, TypeAdapter, ValidationError

from ..common.errors import Error
from .declaration import Options, declarations

Function = TypeVar("Function", bound=Callable[..., Any])

_IN_WORDS: dict[object, str] = {
    bool: "a bool",
    int: "an int",
    float: "a number",
    str: "a str",
    os.PathLike: "a Path",
    Callable: "a function",
}


def validated(function: Function) -> Function:
    """The function, raising `Error` for an argument that its annotation does not allow. None stands for the default."""
    return _held_to(inspect.signature(function, eval_str=True), function)


def validated_options(options: type[Options]) -> Callable[[Function], Function]:
    """As `validated`, for a function that ends in `**options: Unpack[Keywords]`.

    That form lets functions and their overloads share keywords. `help()` would show none of them, so the signature
    gets each by name, with its type from the `TypedDict` and its default from `options`.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *named, packed = signature.parameters.values()
        (keywords,) = get_args(packed.annotation)
        defaults = {each.name: each.default for each in declarations(options)}
        for name, hint in get_type_hints(keywords, include_extras=True).items():
            named.append(inspect.Parameter(name, packed.KEYWORD_ONLY, default=defaults[name], annotation=hint))
        return _held_to(signature.replace(parameters=named), function)

    return decorate


def _held_to(signature: inspect.Signature, function: Function) -> Function:
    @wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        try:
            call = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        for name, value in list(call.arguments.items()):
            parameter = signature.parameters[name]
            # But not for a switch that is on by default: whoever passes `upload=None` does not mean to upload.
            means_default = value is None and not (parameter.default is parameter.empty or parameter.default is True)
            if means_default or value is parameter.default:
                del call.arguments[name]
            elif parameter.kind is parameter.VAR_POSITIONAL:
                call.arguments[name] = tuple(_allowed(parameter, each) for each in value)
            else:
                call.arguments[name] = _allowed(parameter, value)
        return function(*call.args, **call.kwargs)

    hints = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    checked.__annotations__ = hints | {"return": signature.return_annotation}
    vars(checked)["__signature__"] = signature
    return cast(Function, checked)


def _allowed(parameter: inspect.Parameter, given: object) -> object:
    value, hint = _plain(given), parameter.annotation
    if not _plainly_fits(value, _alternatives(hint)):
        try:
            _validator(hint).validate_python(value)
        except ValidationError:
            raise Error(f"{parameter.name} takes {in_words(hint)}, not {reprlib.repr(given)}.") from None
    return value


def _plainly_fits(value: object, hints: tuple[Any, ...]) -> bool:
    """Whether it is of a kind that the commands pass, which thus need not wait for a validator to be built."""
    is_texts = isinstance(value, list | tuple) and Sequence[str] in hints and all(type(it) is str for it in value)
    origins = [get_origin(hint) for hint in hints]
    is_empty_dict = Mapping in origins and isinstance(value, Mapping) and not value
    return type(value) in hints or is_texts or is_empty_dict or (callable(value) and Callable in origins)


def _plain(value: Any) -> Any:
    """The same, with Python's numbers and lists in place of numpy's."""
    if isinstance(value, os.PathLike) and not isinstance(value, Path):
        return os.fspath(value)  # which may be bytes, and is then refused
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return {key: _plain(item) for key, item in value.items()} if type(value) is dict else value


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


@cache
def _validator(hint: Any) -> TypeAdapter[Any]:
    if isinstance(hint, type) and hint not in _IN_WORDS:  # such as a plugin's config, which is not validated again
        return TypeAdapter(InstanceOf[hint])
    return TypeAdapter(hint, config=ConfigDict(strict=True, arbitrary_types_allowed=True))


def in_words(hint: Any) -> str:
    """What an annotation allows beside None, such as "a str or a Path"."""
    return " or ".join(_alternative_in_words(each) for each in _alternatives(hint) if each is not NoneType)


def _alternative_in_words(hint: Any) -> str:
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        number, least, *most = parts
        return in_words(number) + (f" from {least.ge} to {most[0].le}" if most else f" of {least.ge} or more")
    if origin is Literal:
        return " or ".join(map(repr, parts))
    if origin in (Sequence, tuple):
        return f"a {'tuple' if origin is tuple else 'list'} (each item {in_words(parts[0])})"
    if origin is Mapping:
        return f"a dict from {in_words(parts[0])} to {in_words(parts[1])}"
    if origin is type:
        return f"a subclass of {parts[0].__bound__.__name__}"
    return _IN_WORDS.get(origin, f"a {origin.__name__}")
