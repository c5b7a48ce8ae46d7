"""Run a parsed template as llama.cpp would, within a fixed number of steps. It can reach nothing but its variables."""

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from . import library
from .library import UNDEFINED, Failure, Namespace, kind_of, text_of
from .syntax import Node

_MAX_STEPS = 400_000  # llama.cpp's own templates take up to a few thousand
_CHARACTERS_IN_A_STEP = 64
_MAX_CALL_DEPTH = 32


class _Jump(Exception):
    """Its argument is `break` or `continue`."""


def render(body: list[Node], variables: Mapping[str, Any]) -> str:
    """The template's text. Raises `Failure` where llama.cpp would fail, and another exception if that is not known."""
    return _Renderer(variables).block(body)


class _Renderer:
    """It has a method for each kind of node."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._scope = ChainMap(dict(variables), library.GLOBALS)
        self._steps = self._call_depth = 0
        self._undefined_reads = 0

    def _value(self, node: Node | None) -> Any:
        if node is None:
            return UNDEFINED
        try:
            self._spend(1)
            value = getattr(self, node.kind)(*node.parts)
            if isinstance(value, str | list):
                library.fitting(len(value))
                self._spend(len(value) // _CHARACTERS_IN_A_STEP)
        except Failure as failure:
            failure.position = node.position if failure.position is None else failure.position
            raise
        self._undefined_reads += value is UNDEFINED
        return value

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise Failure(f"it does not end within {_MAX_STEPS} steps", is_final=True)

    def _weighed(self, value: Any) -> Any:
        """Pay for all that a value holds before it is worked on, since a list that shares its items may be vast."""
        if isinstance(value, str):
            self._spend(len(value) // _CHARACTERS_IN_A_STEP)
        elif isinstance(value, list | tuple | dict):
            self._spend(len(value))
            for item in value.items() if isinstance(value, dict) else value:
                self._weighed(item)
        return value

    @contextlib.contextmanager
    def _inner_scope(self) -> Iterator[None]:
        self._scope = self._scope.new_child()
        try:
            yield
        finally:
            self._scope = self._scope.parents

    def block(self, body: Sequence[Node]) -> str:
        """Statements and text, one after another."""
        return "".join(text_of(self._weighed(self._value(node))) for node in body)

    def literal(self, value: Any) -> Any:
        """A number or a text."""
        return value

    def name(self, name: str) -> Any:
        """A variable."""
        return self._scope.get(name, UNDEFINED)

    def array(self, *items: Node) -> list[Any]:
        """A list or a tuple."""
        return list(map(self._value, items))

    def object(self, *items: Node) -> dict[Any, Any]:
        """A dict, from its keys and values in turn."""
        values = self.array(*items)
        return dict(zip(values[::2], values[1::2], strict=True))

    def choice(self, condition: Node, chosen: Node, otherwise: Node | None) -> Any:
        """`if`, as a statement or in an expression."""
        before = self._undefined_reads
        holds = self._value(condition)
        reads_undefined = self._undefined_reads > before
        try:
            return self._value(chosen if holds else otherwise) if holds or otherwise else UNDEFINED
        except Failure as failure:
            failure.wants_input = reads_undefined if failure.wants_input is None else failure.wants_input
            raise

    def logic(self, word: str, left: Node, right: Node) -> Any:
        """`and` and `or`."""
        value = self._value(left)
        return self._value(right) if bool(value) == (word == "and") else value

    def unary(self, sign: str, operand: Node) -> Any:
        """`not`, or a sign."""
        value = self._value(operand)
        return not value if sign == "not" else library.operate(sign, 0, value)

    def binary(self, sign: str, left: Node, right: Node) -> Any:
        """Arithmetic, or joining."""
        return library.operate(sign, self._weighed(self._value(left)), self._weighed(self._value(right)))

    def comparison(self, signs: Sequence[str], operands: Sequence[Node]) -> bool:
        """One comparison, or a chain of them."""
        return all(self.binary(sign, *operands[at : at + 2]) for at, sign in enumerate(signs))

    def attribute(self, owner: Node, name: str) -> Any:
        """`a.b`, where a method comes before a key."""
        value = self._value(owner)
        return self._method(value, name) or (value.get(name, UNDEFINED) if isinstance(value, dict) else UNDEFINED)

    def item(self, owner: Node, index: Node | None = None) -> Any:
        """`a[b]`, where a key comes before a method."""
        value, key = self._value(owner), self._value(index)
        if isinstance(value, dict) and key in value:
            return value[key]
        if isinstance(value, list | str) and isinstance(key, int):
            return value[key] if -len(value) <= key < len(value) else UNDEFINED
        return (value is not UNDEFINED and self._method(value, key)) or UNDEFINED

    def _method(self, value: Any, name: Any) -> library.Function | None:
        method = library.method_of(value, name)
        return method and (lambda *arguments, **keywords: method(self._weighed(value), *arguments, **keywords))

    def slice(self, owner: Node, *bounds: Node | None) -> Any:
        """`a[b:c:d]`."""
        value, numbers = self._value(owner), [bound and self._value(bound) for bound in bounds]
        return library.filtered("slice", value, *numbers, *[None] * (3 - len(numbers)))

    def call(self, callee: Node, arguments: Sequence[Node]) -> Any:
        """A call of a function, a method or a macro."""
        positional, keywords = self._arguments(arguments)
        function = self._value(callee)
        if not callable(function):
            name = f"'{callee.parts[-1]:.80}'" if callee.kind in ("name", "attribute") else kind_of(function)
            raise Failure(f"it cannot call {name}")
        return function(*positional, **keywords)

    def _arguments(self, nodes: Sequence[Node]) -> tuple[list[Any], dict[str, Any]]:
        positional: list[Any] = []
        keywords: dict[str, Any] = {}
        for node in nodes:
            is_plain = node.kind not in ("keyword", "spread")
            value = self._weighed(self._value(node if is_plain else node.parts[1]))
            if is_plain or node.parts[0] == "*":
                positional += [value] if is_plain else value
            else:
                keywords |= value if node.kind == "spread" else {node.parts[0]: value}
        return positional, keywords

    def _applied(self, node: Node) -> tuple[str, list[Any], dict[str, Any]]:
        name, arguments = node.parts if node.kind == "call" else (node, ())
        if name.kind != "name":
            raise Failure("a filter or a test must be a name", is_final=True)
        return name.parts[0], *self._arguments(arguments)

    def filter(self, operand: Node, applied: Node) -> Any:
        """`a | b(c)`."""
        value = self._weighed(self._value(operand))
        name, positional, keywords = self._applied(applied)
        if isinstance(value, list):  # it may take its arguments once for each item
            self._spend(len(value) * len(text_of(positional)) // _CHARACTERS_IN_A_STEP)
        return library.filtered(name, value, *positional, **keywords)

    def test(self, operand: Node, applied: Node) -> Any:
        """`a is b(c)`."""
        value = self._weighed(self._value(operand))
        name, positional, _ = self._applied(applied)
        return library.test_named(name)(value, *positional)

    def assignment(self, target: Node, source: Node) -> str:
        """`set`, and the definition of a macro."""
        self._assign(target, self._value(source))
        return ""

    def _assign(self, target: Node, value: Any) -> None:
        if target.kind == "name":
            self._scope[target.parts[0]] = value
        elif target.kind == "array" and isinstance(value, list) and len(value) == len(target.parts):
            for each, item in zip(target.parts, value, strict=True):
                self._assign(each, item)
        elif target.kind == "attribute" and isinstance(owner := self._value(target.parts[0]), dict):
            owner[target.parts[1]] = value
        else:
            raise Failure(f"it cannot assign {kind_of(value)} to that")

    def loop(self, target: Node, source: Node, body: list[Node], otherwise: list[Node]) -> str:
        """`for`."""
        has_condition = source.kind == "choice" and source.parts[2] is None
        value = self._value(source.parts[1] if has_condition else source)
        value = [] if value is UNDEFINED else value
        if not isinstance(value, list | dict):
            raise Failure(f"it cannot loop over {kind_of(value)}")
        items = list(value)
        if isinstance(value, dict) and target.kind == "array":
            items = list(map(list, value.items()))
        if has_condition:
            items = [item for item in items if self._passes(target, item, source.parts[0])]
        pieces = []
        for index, item in enumerate(items):
            self._spend(4)
            with self._inner_scope():
                self._scope["loop"] = _loop_at(index, items)
                self._assign(target, item)
                try:
                    pieces.append(self.block(body))
                except _Jump as jump:
                    if jump.args == ("break",):
                        break
        return "".join(pieces) if items else self.block(otherwise)

    def _passes(self, target: Node, item: Any, condition: Node) -> bool:
        with self._inner_scope():
            self._assign(target, item)
            return bool(self._value(condition))

    def jump(self, word: str) -> None:
        """`break` and `continue`."""
        raise _Jump(word)

    def macro(self, parameters: Sequence[Node], body: Node) -> library.Function:
        """A macro sees the variables of its caller."""
        return partial(self._expanded, parameters, body)

    def _expanded(self, parameters: Sequence[Node], body: Node, /, *arguments: Any, **keywords: Any) -> Any:
        if self._call_depth >= _MAX_CALL_DEPTH:
            raise Failure("its macros call each other without end", is_final=True)
        self._spend(len(parameters))
        bound = {}
        for index, parameter in enumerate(parameters):
            name = parameter.parts[0]
            if name in keywords or index < len(arguments):
                bound[name] = keywords[name] if name in keywords else arguments[index]
            elif parameter.kind == "keyword":
                bound[name] = self._value(parameter.parts[1])
            elif not keywords:
                raise Failure(f"a macro is called without its argument '{name!s:.80}'")
        self._call_depth += 1
        with self._inner_scope():
            self._scope.update(bound)
            text = self._value(body)
        self._call_depth -= 1
        return text

    def call_block(self, call: Node, caller: Node) -> Any:
        """`{% call %}`."""
        with self._inner_scope():
            self._scope["caller"] = self._value(caller)
            return self._value(call)


def _loop_at(index: int, items: Sequence[Any]) -> Namespace:
    left = len(items) - index
    return Namespace(
        index=index + 1,
        index0=index,
        revindex=left,
        revindex0=left - 1,
        first=not index,
        last=left == 1,
        length=len(items),
        previtem=items[index - 1] if index else UNDEFINED,
        nextitem=items[index + 1] if left > 1 else UNDEFINED,
    )
