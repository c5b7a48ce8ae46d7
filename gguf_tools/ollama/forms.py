"""The ways in which a chat template prints a value. Each is given twice: in Python, and as a Go template.

Ollama's templates have no function that trims text, spaces JSON or formats a date, so these are made of `slice`.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from operator import methodcaller
from typing import Any

from .go import string


@dataclass(frozen=True)
class Form:
    """`definition` is the body of a Go template called `name`. Without one, Go prints the value as it is."""

    name: str
    apply: Callable[[Any], str] = field(compare=False)
    definition: str = field(default="", compare=False)


AS_IT_IS = Form("as it is", str)
PYTHON_BOOL = Form("Python bool", str, "{{ if . }}True{{ else }}False{{ end }}")

_BLANKS = {"": "", "newlines": "\n", "blanks": " \t\n\r\v\f"}
_TRIM_LEFT = """
{{ range len $s }}{{ if eq (slice $s 0 1) BLANKS }}{{ $s = slice $s 1 }}{{ else }}{{ break }}{{ end }}{{ end }}"""
_TRIM_RIGHT = """
{{ range len $s }}{{ $n := len (slice $s 1) }}
  {{ if eq (slice $s $n) BLANKS }}{{ $s = slice $s 0 $n }}{{ else }}{{ break }}{{ end }}
{{ end }}"""


def _trimmed(left: str, right: str) -> Form:
    sides = {"left": (left, _TRIM_LEFT), "right": (right, _TRIM_RIGHT)}
    name = ", ".join(f"{side} {what}" for side, (what, _) in sides.items() if what)
    loops = [loop.replace("BLANKS", " ".join(map(string, _BLANKS[what]))) for what, loop in sides.values() if what]
    definition = "".join(["{{ $s := . }}", *loops, "\n{{ $s }}"])
    return Form(f"trim {name}", lambda text: text.lstrip(_BLANKS[left]).rstrip(_BLANKS[right]), definition)


TEXT_FORMS = (AS_IT_IS, *(_trimmed(left, right) for left in _BLANKS for right in _BLANKS if left or right))

# It reads Go's JSON, which is compact and escapes HTML, a byte at a time.
_RESPACE_JSON = r"""{{ $quoted := false }}{{ $skip := "" }}{{ $pad := MARGIN }}
{{ range $i := len . }}{{ $rest := slice $ $i }}{{ $c := slice $rest 0 1 }}
  {{ if $skip }}{{ $skip = slice $skip 1 }}
  {{ else if eq $c "\\" }}{{ $e := slice $rest 0 2 }}
    {{ if eq $e "\\u" }}{{ $e = slice $rest 0 6 }}{{ end }}{{ $skip = slice $e 1 }}
    {{ if eq $e "\\u003c" }}<{{ else if eq $e "\\u003e" }}>{{ else if eq $e "\\u0026" }}&{{ else }}{{ $e }}{{ end }}
  {{ else if eq $c "\"" }}{{ $quoted = not $quoted }}{{ $c }}
  {{ else if $quoted }}{{ $c }}
  {{ else if eq $c ":" }}{{ COLON }}
  {{ else if eq $c "," }}{{ COMMA }}{{ $pad }}NESTING
  {{ else }}{{ $c }}{{ end }}
{{ end }}"""
_NESTING = """
  {{ else if eq $c "{" "[" }}{{ $c }}
    {{ if eq (slice $rest 1 2) "}" "]" }}{{ slice $rest 1 2 }}{{ $skip = $c }}
    {{ else }}{{ $pad = print $pad INDENT }}{{ $pad }}{{ end }}
  {{ else if eq $c "}" "]" }}{{ $pad = slice $pad 0 (len (slice $pad (len INDENT))) }}{{ $pad }}{{ $c }}"""


def _json(name: str, comma: str, colon: str, indent: int = 0, depth: int = 0) -> Form:
    margin = "\n" + " " * indent * depth if indent else ""
    definition = _RESPACE_JSON.replace("NESTING", _NESTING if indent else "")
    for word, text in {"MARGIN": margin, "COLON": colon, "COMMA": comma, "INDENT": " " * indent}.items():
        definition = definition.replace(word, string(text))

    @lru_cache(maxsize=256)  # Python indents slowly, and every sample chat has the same tools
    def respaced(text: str) -> str:
        style: dict[str, Any] = {"indent": indent or None, "separators": (comma, colon)}
        return json.dumps(json.loads(text), ensure_ascii=False, **style).replace("\n", margin)

    return Form(name, lambda value: respaced(json.dumps(value)), definition)


JSON = _json("JSON", ", ", ": ")
JSON_FORMS = (
    JSON,
    _json("compact JSON", ",", ":"),
    *(
        _json(f"JSON, indent {indent}, depth {depth}", ",", ": ", indent, depth)
        for indent in (2, 4)
        for depth in (0, 1)
    ),
)

_SCALAR_TYPES = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}


def _typescript(schema: dict[str, Any]) -> str:
    kind = schema.get("type", "")
    if kind == "array":
        return _SCALAR_TYPES.get(schema.get("items", {}).get("type"), "any") + "[]"
    if kind == "string" and "enum" in schema:
        return " | ".join(f'"{it}"' for it in schema["enum"])
    if kind == "object" and "properties" in schema:
        return "{ " + "".join(f"{name}: {_typescript(it)}, " for name, it in schema["properties"].items()) + "}"
    return "object" if kind == "object" else _SCALAR_TYPES.get(kind, "any")


TYPESCRIPT = Form(
    "TypeScript",
    _typescript,
    r"""{{ $type := print .Type }}{{ $item := "" }}
{{ if eq (printf "%T" .Items) "map[string]interface {}" }}{{ $item = print (index .Items "type") }}{{ end }}
{{ if gt (len .Type) 1 }}{{ range $i, $it := .Type }}{{ if $i }} | {{ end }}{{ $it }}{{ end }}
{{ else if eq $type "array" }}
  {{ if eq $item "string" "number" "boolean" }}{{ $item }}{{ else if eq $item "integer" }}number{{ else }}any{{ end }}[]
{{ else if and (eq $type "string") .Enum }}{{ range $i, $it := .Enum }}{{ if $i }} | {{ end }}"{{ $it }}"{{ end }}
{{ else if and (eq $type "object") .Properties }}{{ "{ " }}
  {{ range $name, $it := .Properties.ToMap }}{{ $name }}: {{ template "TypeScript" $it }}, {{ end }}{{ "}" }}
{{ else if eq $type "integer" }}number
{{ else if eq $type "string" "number" "boolean" "object" }}{{ $type }}
{{ else }}any{{ end }}""",
)


def _months(directive: str) -> str:
    names = {month: datetime(2000, month, 1).strftime(directive) for month in range(1, 13)}
    cases = [f'if eq (slice . 5 7) "{month:02}" }}}}{name}' for month, name in names.items()]
    return "{{ " + "\n{{ else ".join(cases) + "{{ end }}"


# Ollama's `currentDate` ignores any format, and gives 2006-01-02.
_DATE_PARTS = {
    "%F": "{{ . }}",
    "%Y": "{{ slice . 0 4 }}",
    "%y": "{{ slice . 2 4 }}",
    "%m": "{{ slice . 5 7 }}",
    "%d": "{{ slice . 8 }}",
    "%-m": '{{ if eq (slice . 5 6) "0" }}{{ slice . 6 7 }}{{ else }}{{ slice . 5 7 }}{{ end }}',
    "%-d": '{{ if eq (slice . 8 9) "0" }}{{ slice . 9 }}{{ else }}{{ slice . 8 }}{{ end }}',
    "%b": _months("%b"),
    "%B": _months("%B"),
}
ISO_DATE = Form("ISO date", methodcaller("strftime", "%Y-%m-%d"))


def date_form(pattern: str) -> Form | None:
    """For a pattern of `strftime`. None if it needs more than Ollama tells, such as the hour or the weekday."""
    pieces = [it for it in re.split(r"(%-?.?)", pattern) if it]
    if not pattern.isprintable() or any(it.startswith("%") and it not in _DATE_PARTS for it in pieces):
        return None
    try:
        datetime(2000, 1, 1).strftime(pattern)
    except ValueError:  # Windows lacks %-d
        return None
    definition = "".join(_DATE_PARTS.get(it) or f"{{{{ {string(it)} }}}}" for it in pieces)
    return Form(f"date as {pattern}", methodcaller("strftime", pattern), definition)
