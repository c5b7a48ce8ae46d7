"""Parse a chat template in llama.cpp's dialect.

It has no `raw`, `with`, `**`, `1e3` or `\\u` escapes, and it lets commas be left out.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_MAX_DEPTH = 128  # llama.cpp's
_OPENING = re.compile(r"\{[{%#]")
_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<edge>\{[{%]-?|-?[%}]\})
      | (?P<sign>[<>=!]=|\*\*|//|[-+~*/%<>=()\[\]{},.:|])
      | (?P<string>(?P<quote>['"])(?:(?!(?P=quote))[^\\]|\\[ntrbfv\\'"]|\\x[0-9a-fA-F]{2})*+(?P=quote))
      | (?P<number>\d+(?:\.\d+)?)
      | (?P<name>\w+)
    )""",
    re.VERBOSE | re.ASCII,
)
_ESCAPE = re.compile(r"\\(?:x(..)|(.))")
_ESCAPED = dict(zip("ntrbfv", "\n\t\r\b\f\v", strict=True))
_COMPARISONS = ("in", "<", ">", "<=", ">=", "==", "!=")


class Refused(Exception):
    """Its arguments are the cause, and the position in the template."""


class Node(NamedTuple):
    """A statement or an expression. The renderer has a method for each kind, which takes its parts."""

    kind: str
    position: int
    parts: tuple[Any, ...]


class Program(NamedTuple):
    """A parsed template, and where it first uses each filter and each test."""

    body: list[Node]
    filters: dict[str, int]
    tests: dict[str, int]


def parse(template: str) -> Program:
    """Raises `Refused` where llama.cpp's parser would."""
    parser = _Parser(list(_tokens(template)))
    return Program(parser.body("")[0], parser.filters, parser.tests)


class _Token(NamedTuple):
    kind: str  # a group of `_TOKEN`, "text" or "end"
    text: str  # empty for plain text, which must not be taken for a word of the language
    position: int
    plain: str = ""


def _tokens(template: str) -> Iterator[_Token]:
    position, strips = 0, False
    while opening := _OPENING.search(template, position):
        plain = template[position : opening.start()]
        plain = plain.lstrip() if strips else plain
        if plain := plain.rstrip() if template.startswith("-", opening.end()) else plain:
            yield _Token("text", "", position, plain)
        position = opening.start()
        if opening[0] == "{#":
            end = template.find("#}", opening.end())
            if end < 0:
                raise Refused("a comment is never closed", position)
            position, strips = end + 2, template[end - 1] == "-"
            continue
        open_braces = 0
        while True:
            token = _token_at(template, position, in_braces=open_braces > 0)
            position, strips = token.position + len(token.text), token.text.startswith("-")
            if token.kind == "edge":
                token = token._replace(text=token.text.strip("-"))
            yield token
            if token.text in ("}}", "%}"):
                break
            open_braces += {"{": 1, "}": -1}.get(token.text, 0)
    yield _Token("end", "", len(template))


def _token_at(template: str, position: int, *, in_braces: bool) -> _Token:
    match = _TOKEN.match(template, position)
    if not match:
        rest = template[position:].lstrip()
        position = len(template) - len(rest)
        if rest.startswith(("'", '"')):
            raise Refused("a string is never closed, or has an escape that llama.cpp lacks", position)
        raise Refused(f"unexpected {rest[0]!r}" if rest else "a tag is never closed", position)
    kind = str(match.lastgroup)
    if in_braces and match[kind] == "}}":
        return _Token("sign", "}", match.start(kind))
    return _Token(kind, match[kind], match.start(kind))


def _unquoted(literal: str) -> str:
    return _ESCAPE.sub(lambda it: chr(int(it[1], 16)) if it[1] else _ESCAPED.get(it[2], it[2]), literal[1:-1])


class _Parser:
    """Each method takes one construct, or raises `Refused`."""

    def __init__(self, tokens: list[_Token]) -> None:
        self._tokens = tokens
        self._index = 0
        self._depth = 0
        self.filters: dict[str, int] = {}
        self.tests: dict[str, int] = {}

    @property
    def _next(self) -> _Token:
        return self._tokens[self._index]

    def _node(self, kind: str, *parts: Any) -> Node:
        return Node(kind, self._tokens[self._index - 1].position, parts)

    def _take(self, *texts: str) -> bool:
        """Pass over these tokens if they come next, in this order."""
        if self._tokens[self._index].text != texts[0]:
            return False
        coming = self._tokens[self._index : self._index + len(texts)]
        found = tuple(token.text for token in coming) == texts
        if found:
            self._index += len(texts)
        return found

    def _take_any(self, *texts: str) -> str | None:
        text = self._tokens[self._index].text
        return text if text in texts and self._take(text) else None

    def _expect(self, text: str) -> None:
        if not self._take(text):
            raise self._wanted(f"'{text}'")

    def _wanted(self, what: str) -> Refused:
        found = f"{self._next.text[:40]!r}" if self._next.text else "the end"
        return Refused(f"expected {what} but found {found}", self._next.position)

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise Refused(f"it is nested more than {_MAX_DEPTH} deep", self._next.position)
        yield
        self._depth -= 1

    def body(self, *endings: str) -> tuple[list[Node], str]:
        """The nodes up to one of `endings`, and that ending, whose name is taken too. "" is the template's end."""
        nodes: list[Node] = []
        while self._next.kind != "end":
            if ending := next((it for it in endings if it and self._take("{%", it)), None):
                return nodes, ending
            with self._nested():
                nodes.append(self._item())
        if "" not in endings:
            raise self._wanted(f"'{endings[-1]}'")
        return nodes, ""

    def _item(self) -> Node:
        if (token := self._next).kind == "text":
            self._index += 1
            return self._node("literal", token.plain)
        if self._take("{{"):
            node, closing = self._expression(), "}}"
        else:
            self._expect("{%")
            node, closing = self._statement(), "%}"
        self._expect(closing)
        return node

    def _block(self, *endings: str) -> tuple[list[Node], str]:
        self._expect("%}")
        return self.body(*endings)

    def _statement(self) -> Node:
        if self._take("if"):
            return self._branches()
        if self._take("for"):
            target = self._sequence(self._atom)
            self._expect("in")
            items = self._expression()
            body, ending = self._block("else", "endfor")
            otherwise = self._block("endfor")[0] if ending == "else" else []
            return Node("loop", items.position, (target, items, body, otherwise))
        if self._take("set"):
            target = self._sequence(self._expression)
            value = self._sequence(self._expression) if self._take("=") else self._captured("endset")
            return Node("assignment", target.position, (target, value))
        if self._take("macro"):
            name, parameters = self._atom(), self._arguments(may_spread=False)
            return self._node("assignment", name, self._node("macro", parameters, self._captured("endmacro")))
        if self._take("call"):
            parameters = self._arguments(may_spread=False) if self._next.text == "(" else []
            if self._next.kind != "name":
                raise self._wanted("a macro's name")
            call = self._node("call", self._atom(), self._arguments())
            return self._node("call_block", call, self._node("macro", parameters, self._captured("endcall")))
        if self._take("filter"):
            applied = self._applied(self.filters)
            return self._node("filter", self._captured("endfilter"), applied)
        if word := self._take_any("break", "continue"):
            return self._node("jump", word)
        if self._take_any("generation", "endgeneration"):
            return self._node("literal", "")
        raise self._wanted("a statement that llama.cpp allows here")

    def _captured(self, ending: str) -> Node:
        return self._node("block", self._block(ending)[0])

    def _branches(self) -> Node:
        condition = self._expression()
        body, ending = self._block("elif", "else", "endif")
        otherwise = self._captured("endif") if ending == "else" else None
        if ending == "elif":
            with self._nested():
                otherwise = self._branches()
        return self._node("choice", condition, self._node("block", body), otherwise)

    def _sequence(self, item: Callable[[], Node]) -> Node:
        items = [item()]
        while self._take(","):
            items.append(item())
        return self._node("array", *items) if len(items) > 1 else items[0]

    def _expression(self) -> Node:
        with self._nested():
            value = self._either()
            if not self._take("if"):
                return value
            return self._node("choice", self._either(), value, self._expression() if self._take("else") else None)

    def _either(self) -> Node:
        return self._chain("logic", ("or",), lambda: self._chain("logic", ("and",), self._negation))

    def _chain(self, kind: str, operators: tuple[str, ...], operand: Callable[[], Node]) -> Node:
        node = operand()
        while operator := self._take_any(*operators):
            node = self._node(kind, operator, node, operand())
        return node

    def _negation(self) -> Node:
        if self._take("not"):
            with self._nested():
                return self._node("unary", "not", self._negation())
        operands, operators = [self._sum()], []
        while operator := self._take_any(*_COMPARISONS) or (self._take("not", "in") and "not in"):
            operators.append(operator)
            operands.append(self._sum())
        return self._node("comparison", operators, operands) if operators else operands[0]

    def _sum(self) -> Node:
        return self._chain(
            "binary", ("+", "-", "~"), lambda: self._chain("binary", ("*", "/", "//", "%"), self._tested)
        )

    def _tested(self) -> Node:
        node = self._value()
        while self._take("|"):
            node = self._node("filter", node, self._applied(self.filters))
        while self._take("is"):
            is_negated, test = self._take("not"), self._applied(self.tests)
            following = self._next
            is_value = following.kind in ("name", "number", "string") or following.text in ("[", "{")
            if test.kind == "name" and is_value and following.text not in ("and", "or", "else"):
                test = self._node("call", test, [self._value()])
            node = self._node("test", node, test)
            node = self._node("unary", "not", node) if is_negated else node
        return node

    def _applied(self, seen: dict[str, int]) -> Node:
        """A filter or a test, with any arguments."""
        name = self._atom()
        if name.kind == "name":
            seen.setdefault(name.parts[0], name.position)
        return self._suffixes(name) if self._next.text == "(" else name

    def _value(self) -> Node:
        if sign := self._take_any("+", "-"):
            with self._nested():
                return self._node("unary", sign, self._value())
        return self._suffixes(self._atom())

    def _suffixes(self, node: Node) -> Node:
        """Calls, attributes, subscripts and slices."""
        while self._next.text in ("(", ".", "["):
            if self._take("."):
                key = self._atom()
                node = (
                    self._node("attribute", node, *key.parts) if key.kind == "name" else self._node("item", node, key)
                )
            elif self._take("["):
                node = self._subscript(node)
            else:
                node = self._node("call", node, self._arguments())
        return node

    def _subscript(self, node: Node) -> Node:
        bounds: list[Node | None] = []
        is_slice = False
        while not self._take("]"):
            bounds.append(None if self._next.text == ":" else self._expression())
            is_slice |= self._take(":")
        return self._node("slice", node, *bounds[:3]) if is_slice else self._node("item", node, *bounds[:1])

    def _arguments(self, *, may_spread: bool = True) -> list[Node]:
        self._expect("(")
        arguments = []
        while not self._take(")"):
            spread = may_spread and self._take_any("*", "**")
            node = self._expression()
            if spread:
                node = self._node("spread", spread, node)
            elif self._take("="):
                node = self._node("keyword", node.parts[0], self._expression())
            arguments.append(node)
            self._take(",")
        return arguments

    def _atom(self) -> Node:
        token = self._next
        if token.kind == "name":
            self._index += 1
            return self._node("name", token.text)
        if token.kind == "number":
            if len(token.text) > 19 and "." not in token.text:
                raise Refused("a number is too large", token.position)
            self._index += 1
            return self._node("literal", float(token.text) if "." in token.text else int(token.text))
        if token.kind == "string":
            pieces = []
            while self._next.kind == "string":
                pieces.append(_unquoted(self._next.text))
                self._index += 1
            return self._node("literal", "".join(pieces))
        if self._take("("):
            node = self._sequence(self._expression)
            self._expect(")")
            return node
        opening = self._take_any("[", "{")
        if not opening:
            raise self._wanted("a value")
        items = []
        while not self._take("]" if opening == "[" else "}"):
            items.append(self._expression())
            if opening == "{":
                self._expect(":")
                items.append(self._expression())
            self._take(",")
        return self._node("array" if opening == "[" else "object", *items)
