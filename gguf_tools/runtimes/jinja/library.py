"""llama.cpp's values, operators, filters and tests. Which of them exist is exact; what they give is close enough."""

import json
import operator
from collections.abc import Callable
from typing import Any

MAX_SIZE = 1 << 22  # characters or items in one value
Function = Callable[..., Any]


class Failure(Exception):
    """llama.cpp would stop here. Any other exception means that this model of it cannot tell."""

    def __init__(self, cause: str, *, is_deliberate: bool = False, is_final: bool = False) -> None:
        super().__init__(cause)
        self.is_deliberate = is_deliberate  # the template raised it
        self.is_final = is_final  # no other chat or setting can make up for it
        self.position: int | None = None
        self.wants_input: bool | None = None  # whether the condition that led here read an undefined value


class Undefined:
    """The value of a name or a key that does not exist."""

    def __bool__(self) -> bool:
        return False


UNDEFINED = Undefined()


class Namespace(dict[str, Any]):
    """Unlike a dict, it has no methods."""


def text_of(value: Any) -> str:
    """A value as it is printed."""
    return "" if value is UNDEFINED else str(value)


def fitting(size: int) -> None:
    """Raise `Failure` before a value of this size is made, if it is absurd."""
    if size > MAX_SIZE:
        raise Failure(f"it makes a value of over {MAX_SIZE} characters or items", is_final=True)


def kind_of(value: Any) -> str:
    """The name of a value's type, for a message."""
    names = {str: "a string", list: "a list", dict: "a dict", type(None): "none", Undefined: "an undefined value"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else "this value")


_ARITHMETIC: dict[str, Function] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv},
    **{"//": operator.floordiv, "%": operator.mod},
    **{"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
}


def operate(sign: str, left: Any, right: Any) -> Any:
    """A binary operator. Unlike Jinja, llama.cpp joins a string to anything, none and undefined included."""
    if sign in ("==", "!="):
        return (left == right) == (sign == "==")
    kinds = {type(left), type(right)}
    if sign in ("in", "not in") and (right is UNDEFINED or left is not UNDEFINED):
        if right is UNDEFINED or isinstance(right, list | dict) or kinds == {str}:
            return (right is not UNDEFINED and left in right) == (sign == "in")
    elif sign in ("+", "~") and str in kinds:
        return "".join(text_of(it) for it in (left, right) if it is not None)
    elif sign == "*" and kinds == {str, int}:
        fitting(len(left) * right if type(left) is str else left * len(right))
        return left * right
    elif sign in _ARITHMETIC and kinds <= {int, float, bool}:
        result = _ARITHMETIC[sign](left, right)
        return max(min(result, 2**63), -(2**63))
    elif (sign == "+" and kinds == {list}) or (sign[0] in "<>" and kinds == {str}):
        return _ARITHMETIC[sign](left, right)
    raise Failure(f"there is no '{sign}' between {kind_of(left)} and {kind_of(right)}")


def _is(*kinds: type) -> Function:
    return lambda value: isinstance(value, kinds)


TESTS: dict[str, Function] = {
    "boolean": _is(bool),
    "callable": callable,
    "defined": lambda value: value is not UNDEFINED,
    "undefined": _is(Undefined),
    "none": _is(type(None)),
    "true": lambda value: value is True,
    "false": lambda value: value is False,
    "odd": lambda value: int(value) % 2 == 1,
    "even": lambda value: int(value) % 2 == 0,
    "divisibleby": lambda value, divisor: int(value) % divisor == 0,
    "string": _is(str),
    "integer": lambda value: type(value) is int,
    "float": _is(float),
    "number": lambda value: type(value) in (int, float),
    "mapping": _is(dict),
    "lower": str.islower,
    "upper": str.isupper,
    "ne": operator.ne,
    "ge": operator.ge,
    "in": lambda value, container: container is not UNDEFINED and value in container,
    "test": lambda name: name in TESTS,
    "sameas": operator.is_,
    **dict.fromkeys(("iterable", "sequence"), _is(dict, list, str, Undefined)),
    **dict.fromkeys(("eq", "equalto"), operator.eq),
    **dict.fromkeys(("gt", "greaterthan"), operator.gt),
    **dict.fromkeys(("lt", "lessthan"), operator.lt),
}


def test_named(name: str) -> Function:
    """Raises `Failure` if llama.cpp has no such test."""
    if name not in TESTS:
        raise Failure(f"it has no test '{name:.80}'", is_final=True)
    return TESTS[name]


def _default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
    return default_value if value is UNDEFINED or value is None or (boolean and not value) else value


def _to_json(value: Any, *_: Any, **__: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda _: None)


def _replace(text: str, old: Any, new: Any, count: int = -1) -> str:
    fitting(len(text) + text.count(text_of(old)) * len(text_of(new)))
    return text.replace(text_of(old), text_of(new), count)


def _format(text: str, *values: Any) -> str:
    first, *others = text.split("{}")
    return first + "".join(text_of(value) + piece for value, piece in zip(values, others, strict=True))


def _number(kind: type) -> Function:
    def converted(value: Any, default: Any = 0) -> Any:
        try:
            return kind(float(value))
        except ValueError:
            return default

    return converted


def _attribute(item: Any, name: Any) -> Any:
    return item if name is None else item.get(name, UNDEFINED) if isinstance(item, dict) else item[name]


def _join(items: list[Any], d: str = "", attribute: Any = None) -> str:
    fitting(len(items) * len(d))
    return d.join(text_of(_attribute(item, attribute)) for item in items)


def _selection(*, keeps: bool, by_attribute: bool) -> Function:
    def selected(items: list[Any], *arguments: Any) -> list[Any]:
        attribute, test = (arguments[0], arguments[1:]) if by_attribute else (None, arguments)
        passes = test_named(test[0]) if test else bool
        return [item for item in items if bool(passes(_attribute(item, attribute), *test[1:])) == keeps]

    return selected


def _map(items: list[Any], *applied: Any, attribute: Any = None, default: Any = UNDEFINED) -> list[Any]:
    if not applied:
        return [_default(_attribute(item, attribute), default) for item in items]
    mapped, size = [], 0
    for item in items:
        mapped.append(filtered(applied[0], item, *applied[1:]))
        fitting(size := size + len(text_of(mapped[-1])))
    return mapped


def _sort(items: list[Any], reverse: bool = False, *_: Any, attribute: Any = None, **__: Any) -> list[Any]:
    return sorted(items, key=lambda item: _attribute(item, attribute), reverse=reverse)


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _items(mapping: dict[Any, Any], *_: Any, **__: Any) -> list[Any]:
    return list(map(list, mapping.items()))


def _giving(make: Callable[[], Any], names: str) -> dict[str, Function]:
    return dict.fromkeys(names.split(), lambda *_, **__: make())


_SELECTIONS = "map reject rejectattr select selectattr unique"
_SCALAR: dict[str, Function] = {"default": _default, "safe": text_of, "string": text_of, "tojson": _to_json}
_NUMERIC = _SCALAR | {"int": _number(int), "float": _number(float)}
_STRING_METHODS = "upper lower strip rstrip lstrip title capitalize startswith endswith split rsplit"
# A filter and a method are the same thing to llama.cpp, and each type has its own.
_METHODS: dict[type, dict[str, Function]] = {
    bool: _NUMERIC,
    int: _NUMERIC | {"abs": abs},
    float: _NUMERIC | {"abs": abs},
    str: {
        **_NUMERIC,
        **{name: getattr(str, name) for name in _STRING_METHODS.split()},
        **{"length": len, "replace": _replace, "format": _format, "indent": lambda text, *_, **__: text},
        "slice": lambda text, *bounds: text[slice(*bounds)],
    },
    list: {
        "default": _default,
        "string": text_of,
        "tojson": _to_json,
        "list": list,
        "length": len,
        "join": _join,
        "sum": sum,
        "min": min,
        "max": max,
        "map": _map,
        "sort": _sort,
        "append": _append,
        "pop": list.pop,
        "first": lambda items: items[0] if items else UNDEFINED,
        "last": lambda items: items[-1] if items else UNDEFINED,
        "slice": lambda items, *bounds: items[slice(*bounds)],
        "reverse": lambda items: items[::-1],
        "unique": lambda items: list(dict.fromkeys(items)),
        "select": _selection(keeps=True, by_attribute=False),
        "reject": _selection(keeps=False, by_attribute=False),
        "selectattr": _selection(keeps=True, by_attribute=True),
        "rejectattr": _selection(keeps=False, by_attribute=True),
    },
    dict: {
        "get": dict.get,
        "keys": list,
        "list": list,
        "items": _items,
        "dictsort": _items,
        "length": len,
        "string": text_of,
        "tojson": _to_json,
        "values": lambda mapping: list(mapping.values()),
    },
    type(None): _SCALAR | _giving(list, f"items {_SELECTIONS}"),
    Undefined: {
        "default": _default,
        **_giving(str, "capitalize join lower replace safe string strip title truncate upper"),
        **_giving(list, f"items list reverse sort {_SELECTIONS}"),
        **_giving(int, "length sum wordcount"),
        **_giving(lambda: UNDEFINED, "first last max min"),
    },
}
_ALIASES = {"count": "length", "d": "default", "trim": "strip"}
_TAKE_ANYTHING_AS_TEXT = ("capitalize", "lower", "replace", "strip", "title", "upper")
FILTERS = frozenset([*_ALIASES, *(name for methods in _METHODS.values() for name in methods)])


def method_of(value: Any, name: Any) -> Function | None:
    """The function of this name that values of this type have, if any. Its first argument is the value."""
    return _METHODS.get(type(value), {}).get(name) if isinstance(name, str) else None


def filtered(name: str, value: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Apply a filter. Raises `Failure` if llama.cpp has none of this name for the value's type."""
    meant = _ALIASES.get(name, name)
    if meant in _TAKE_ANYTHING_AS_TEXT and value is not UNDEFINED:
        value = text_of(value)
    if method := method_of(value, meant):
        return method(value, *arguments, **keywords)
    if name in FILTERS:
        raise Failure(f"it has no filter '{name}' for {kind_of(value)}")
    raise Failure(f"it has no filter '{name:.80}'", is_final=True)


def _raise_exception(message: Any) -> None:
    raise Failure(f"it raises {text_of(message)[:200]!r}", is_deliberate=True)


def _range(*bounds: int) -> list[int]:
    fitting(8 * len(range(*bounds)))
    return list(range(*bounds))


GLOBALS: dict[str, Any] = {
    **{"true": True, "True": True, "false": False, "False": False, "none": None, "None": None},
    **{"raise_exception": _raise_exception, "dict": dict, "namespace": Namespace, "range": _range, "tojson": _to_json},
    "strftime_now": text_of,
}
