"""Tell whether llama.cpp can parse a chat template. Nothing is rendered.

llama.cpp has a dialect of its own, so jinja2 cannot judge: it has no `raw`, `with`, `**`, `1e3` or `\\u` escapes, and
it lets commas be left out. Only acceptance matters here, so operators need no precedence and no tree is built.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..container.values import Kind, Metadata
from .chat_templates import TEMPLATE_KEY

_MAX_CHARACTERS = 1 << 20  # ours; real templates are some fifty times shorter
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
_OPERATORS = ("in", "<", ">", "<=", ">=", "==", "!=", "+", "-", "~", "*", "/", "//", "%")


def template_faults(metadata: Metadata) -> list[str]:
    """A problem for each chat template, the default or a named one, that llama.cpp cannot parse."""
    faults = []
    for key, value in metadata.items():
        if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}."):
            cause = syntax_error(value.decode()) if value.kind == Kind.STRING else "it is not a string"
            if cause:
                faults.append(
                    f"llama.cpp cannot parse the chat template in {key:.200}: {cause}. "
                    "Correct the template, or give another with --chat-template-file."
                )
    return faults


def syntax_error(template: str) -> str | None:
    """What is wrong with a template, and on which line; None if it parses."""
    if len(template) > _MAX_CHARACTERS:
        return f"it has {len(template)} characters, over the limit of {_MAX_CHARACTERS}"
    try:
        _Parser(list(_tokens(template))).body("")
    except _Refused as refusal:
        cause, position = refusal.args
        line = template.count("\n", 0, position) + 1
        return f"{cause}, on line {line}"
    except RecursionError:
        return "it is nested too deeply"
    return None


class _Refused(Exception):
    """Its arguments are the cause, and the position in the template."""


class _Token(NamedTuple):
    kind: str  # a group of `_TOKEN`, or "end"
    text: str
    position: int


def _tokens(template: str) -> Iterator[_Token]:
    """The tokens of all tags, then an end with no text. Plain text and comments give none."""
    position = 0
    while opening := _OPENING.search(template, position):
        position = opening.start()
        if opening[0] == "{#":
            end = template.find("#}", opening.end())
            if end < 0:
                raise _Refused("a comment is never closed", position)
            position = end + 2
            continue
        open_braces = 0
        while True:
            token = _token_at(template, position, in_braces=open_braces > 0)
            position = token.position + len(token.text)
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
            raise _Refused("a string is never closed, or has an escape that llama.cpp lacks", position)
        raise _Refused(f"unexpected {rest[0]!r}" if rest else "a tag is never closed", position)
    kind = str(match.lastgroup)
    if in_braces and match[kind] == "}}":
        return _Token("sign", "}", match.start(kind))
    return _Token(kind, match[kind], match.start(kind))


class _Parser:
    """Each method passes over one construct, or raises `_Refused`."""

    def __init__(self, tokens: list[_Token]) -> None:
        self._tokens = tokens
        self._index = 0
        self._depth = 0

    @property
    def _next(self) -> _Token:
        return self._tokens[self._index]

    def _take(self, *texts: str) -> bool:
        """Pass over these tokens if they come next, in this order."""
        if self._tokens[self._index].text != texts[0]:
            return False
        coming = self._tokens[self._index : self._index + len(texts)]
        found = tuple(token.text for token in coming) == texts
        if found:
            self._index += len(texts)
        return found

    def _take_any(self, *texts: str) -> bool:
        return self._next.text in texts and self._take(self._next.text)

    def _expect(self, text: str) -> None:
        if not self._take(text):
            raise self._wanted(f"'{text}'")

    def _wanted(self, what: str) -> _Refused:
        found = f"{self._next.text[:40]!r}" if self._next.text else "the end"
        return _Refused(f"expected {what} but found {found}", self._next.position)

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise _Refused(f"it is nested more than {_MAX_DEPTH} deep", self._next.position)
        yield
        self._depth -= 1

    def body(self, *endings: str) -> str:
        """Pass over tags, up to and with the name of one of `endings`, and return that. "" is the template's end."""
        while self._next.kind != "end":
            for ending in endings:
                if self._take("{%", ending):
                    return ending
            with self._nested():
                if self._take("{{"):
                    self._expression()
                    self._expect("}}")
                else:
                    self._expect("{%")
                    self._statement()
                    self._expect("%}")
        if "" not in endings:
            raise self._wanted(f"'{endings[-1]}'")
        return ""

    def _block(self, *endings: str) -> str:
        self._expect("%}")
        return self.body(*endings)

    def _statement(self) -> None:
        if self._take("if"):
            self._branches()
        elif self._take("for"):
            self._sequence(self._atom)
            self._expect("in")
            self._expression()
            if self._block("else", "endfor") == "else":
                self._block("endfor")
        elif self._take("set"):
            self._sequence(self._expression)
            if self._take("="):
                self._sequence(self._expression)
            else:
                self._block("endset")
        elif self._take("macro"):
            self._atom()
            self._arguments(may_spread=False)
            self._block("endmacro")
        elif self._take("call"):
            if self._next.text == "(":
                self._arguments(may_spread=False)
            if self._next.kind != "name":
                raise self._wanted("a macro's name")
            self._atom()
            self._arguments()
            self._block("endcall")
        elif self._take("filter"):
            self._filter()
            self._block("endfilter")
        elif not self._take_any("break", "continue", "generation", "endgeneration"):
            raise self._wanted("a statement that llama.cpp allows here")

    def _branches(self) -> None:
        self._expression()
        ending = self._block("elif", "else", "endif")
        if ending == "elif":
            with self._nested():
                self._branches()
        elif ending == "else":
            self._block("endif")

    def _sequence(self, item: Callable[[], None]) -> None:
        item()
        while self._take(","):
            item()

    def _expression(self) -> None:
        with self._nested():
            self._operation()
            if self._take("if"):
                self._operation()
                if self._take("else"):
                    self._expression()

    def _operation(self) -> None:
        """Operands with operators between them. `not` may stand only at the start, or after `and` and `or`."""
        may_negate = True
        while True:
            while may_negate and self._take("not"):
                pass
            self._value()
            while self._take("|"):
                self._filter()
            while self._take("is"):
                self._test()
            may_negate = self._take_any("and", "or")
            if not (may_negate or self._take_any(*_OPERATORS) or self._take("not", "in")):
                return

    def _filter(self) -> None:
        self._atom()
        if self._next.text == "(":
            self._suffixes()

    def _test(self) -> None:
        self._take("not")
        self._atom()
        following = self._next
        is_value = following.kind in ("name", "number", "string") or following.text in ("[", "{")
        if following.text == "(":
            self._suffixes()
        elif is_value and following.text not in ("and", "or", "else"):
            self._value()

    def _value(self) -> None:
        while self._take_any("+", "-"):
            pass
        self._atom()
        self._suffixes()

    def _suffixes(self) -> None:
        """Calls, attributes, subscripts and slices."""
        while self._next.text in ("(", ".", "["):
            if self._take("."):
                self._atom()
            elif self._take("["):
                while not self._take("]"):
                    if not self._take(":"):
                        self._expression()
            else:
                self._arguments()

    def _arguments(self, *, may_spread: bool = True) -> None:
        self._expect("(")
        while not self._take(")"):
            is_spread = may_spread and self._take_any("*", "**")
            self._expression()
            if not is_spread and self._take("="):
                self._expression()
            self._take(",")

    def _atom(self) -> None:
        if self._next.kind in ("name", "number"):
            self._index += 1
        elif self._next.kind == "string":
            while self._next.kind == "string":
                self._index += 1
        elif self._take("("):
            self._sequence(self._expression)
            self._expect(")")
        elif self._take("["):
            while not self._take("]"):
                self._expression()
                self._take(",")
        elif self._take("{"):
            while not self._take("}"):
                self._expression()
                self._expect(":")
                self._expression()
                self._take(",")
        else:
            raise self._wanted("a value")
