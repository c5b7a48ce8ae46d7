"""What a Go template can see of a chat in Ollama. Each value and condition goes by its Go expression."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from .chats import Chat
from .forms import AS_IT_IS, ISO_DATE, JSON, JSON_FORMS, PYTHON_BOOL, TEXT_FORMS, TYPESCRIPT, Form


class Printable(NamedTuple):
    """A value, and the forms in which a template may print it."""

    value: Any
    forms: tuple[Form, ...] = (AS_IT_IS,)


@dataclass
class GoScope:
    """The whole template, or one pass of a loop in it. Where two conditions explain as much, the first is used."""

    conditions: dict[str, bool]
    values: dict[str, Printable]
    loops: dict["Loop", list["GoScope"]] = field(default_factory=dict)
    key: str = ""  # the expression of a name, after which a value without a mark is sought


class Loop(NamedTuple):
    """The Go before and after a loop's body."""

    opening: str
    closing: str


# No field here begins with a bare dot, since Ollama would take the text around it for a tag.
MESSAGES = Loop(
    """{{ range $i, $m := $.Messages }}{{ if SHOWN }}{{ $isLast := eq (len (slice $.Messages $i)) 1 }}""",
    """{{ $previous = $m.Role }}{{ range $m.ToolCalls }}{{ $previous = "calls" }}{{ $called = .Function.Name }}{{ end }}
{{ end }}{{ end }}""",
)
CALLS = Loop("{{ range $j, $call := $m.ToolCalls }}", "{{ end }}")
ARGUMENTS = Loop(
    "{{ $isFirst := true }}{{ range $key, $value := $call.Function.Arguments }}", "{{ $isFirst = false }}{{ end }}"
)
TOOLS = Loop(
    r"""{{ range $k, $tool := $.Tools }}{{ $f := $tool.Function }}{{ $p := $f.Parameters }}
  {{ $schema := print "{\"type\":" (json $p.Type) }}
  {{ with $p.Defs }}{{ $schema = print $schema ",\"$defs\":" (json .) }}{{ end }}
  {{ with $p.Items }}{{ $schema = print $schema ",\"items\":" (json .) }}{{ end }}
  {{ $schema = print $schema ",\"properties\":" $p.Properties }}
  {{ with $p.Required }}{{ $schema = print $schema ",\"required\":" (json .) }}{{ end }}
  {{ $schema = print $schema "}" }}
  {{ $firstDescription := "" }}{{ range $p.Properties }}{{ $firstDescription = .Description }}{{ break }}{{ end }}
  {{ $function := print "{\"name\":" (json $f.Name) }}
  {{ with $f.Description }}{{ $function = print $function ",\"description\":" (json .) }}{{ end }}
  {{ $function = print $function ",\"parameters\":" $schema "}" }}""",
    "{{ end }}",
)
PROPERTIES = Loop(
    """{{ $isFirst := true }}{{ range $key, $property := $p.Properties }}
  {{ $isRequired := false }}{{ range $p.Required }}{{ if eq . $key }}{{ $isRequired = true }}{{ end }}{{ end }}""",
    "{{ $isFirst = false }}{{ end }}",
)
PRELUDE = """{{ $off := and $.IsThinkSet (not $.Think) }}{{ $previous := "" }}{{ $called := "" }}
{{ $hasSystem := false }}{{ $system := "" }}{{ $lastUser := -1 }}{{ $lastAnswer := -1 }}
{{ range $i, $m := $.Messages }}
  {{ if not (SHOWN) }}{{ $hasSystem = true }}{{ $system = SYSTEM }}
  {{ else if eq $m.Role "user" }}{{ $lastUser = $i }}
  {{ else if and (eq $m.Role "assistant") (not $m.ToolCalls) }}{{ $lastAnswer = $i }}{{ end }}
{{ end }}"""
_SYSTEM_IN_PLACE = {"SHOWN": 'or $i (ne $m.Role "system")', "SYSTEM": "$m.Content"}
_SYSTEM_GATHERED = {"SHOWN": 'ne $m.Role "system"', "SYSTEM": "$.System"}

CONTENT, THINKING, CALL_NAME = "$m.Content", "$m.Thinking", "$call.Function.Name"
CALL_ARGUMENTS, RESULT_NAME = "print $call.Function.Arguments", "or $m.ToolName $called"
WHOLE_TOOL = r'print "{\"type\":\"function\",\"function\":" $function "}"'


def with_system_rule(go: str, *, system_in_place: bool) -> str:
    """Complete `PRELUDE` or `MESSAGES`: a later system message stays where it is, or joins the first."""
    for word, expression in (_SYSTEM_IN_PLACE if system_in_place else _SYSTEM_GATHERED).items():
        go = go.replace(word, expression)
    return go


def scope_of(chat: Chat, now: datetime, date_forms: tuple[Form, ...], *, system_in_place: bool) -> GoScope:
    """The outermost scope. Its conditions are those that hold after the last message."""
    messages = chat.messages
    is_shown = [it["role"] != "system" or (system_in_place and i > 0) for i, it in enumerate(messages)]
    systems = [it["content"] for it, shown in zip(messages, is_shown, strict=True) if not shown]
    messages = [it for it, shown in zip(messages, is_shown, strict=True) if shown]
    system, mode = "\n\n".join(systems), chat.context.thinking
    context = {
        "$.Tools": bool(chat.tools),
        "$hasSystem": bool(systems),
        "$system": bool(system),
        "$off": mode == "off",
        'eq $.ThinkLevel "low"': mode == "low",
        'eq $.ThinkLevel "high" "max"': mode == "high",
    }
    values = {
        "$system": Printable(system, TEXT_FORMS),
        "currentDate": Printable(now, date_forms),
        "yesterdayDate": Printable(now - timedelta(days=1), (ISO_DATE,)),
    }
    loops = {
        TOOLS: [_tool(tool, k) for k, tool in enumerate(chat.tools)],
        MESSAGES: [_message(messages, i, context) for i in range(len(messages))],
    }
    return GoScope(_after(messages) | context, values, loops)


def _kind(message: dict[str, Any]) -> str:
    return "calls" if "tool_calls" in message else str(message["role"])


def _after(messages: list[dict[str, Any]]) -> dict[str, bool]:
    previous = _kind(messages[-1]) if messages else ""
    return {f'eq $previous "{it}"': previous == it for it in ("", "user", "assistant", "calls", "tool", "system")}


def _message(messages: list[dict[str, Any]], i: int, context: dict[str, bool]) -> GoScope:
    message, calls = messages[i], messages[i].get("tool_calls", [])
    later = [_kind(it) for it in messages[i + 1 :]]
    conditions = {
        **{f'eq $m.Role "{role}"': message["role"] == role for role in ("user", "assistant", "tool", "system")},
        **_after(messages[:i]),
        "$m.ToolCalls": bool(calls),
        THINKING: "thinking" in message,
        "or $m.Content (not $m.ToolCalls)": bool(message["content"] or not calls),
        "gt $i $lastUser": "user" not in (message["role"], *later),
        "eq $i $lastUser": message["role"] == "user" and "user" not in later,
        "$isLast": not later,
        "lt $i $lastAnswer": "assistant" in later,
        **context,
    }
    values = {
        CONTENT: Printable(message["content"], TEXT_FORMS),
        f"json {CONTENT}": Printable(message["content"], (JSON,)),
        THINKING: Printable(message.get("thinking", ""), TEXT_FORMS),
        "$m.ToolCallID": Printable(message.get("tool_call_id", "")),
        RESULT_NAME: Printable(message.get("name", "")),
    }
    return GoScope(conditions, values, {CALLS: [_call(call, j, context) for j, call in enumerate(calls)]})


def _call(call: dict[str, Any], j: int, context: dict[str, bool]) -> GoScope:
    arguments = call["function"]["arguments"]
    values = {
        CALL_NAME: Printable(call["function"]["name"]),
        CALL_ARGUMENTS: Printable(arguments, JSON_FORMS),
        "$call.ID": Printable(call["id"]),
    }
    each = [_argument(key, value, is_first=n == 0) for n, (key, value) in enumerate(arguments.items())]
    return GoScope({"$j": j > 0, "$call.Function.Arguments": bool(arguments), **context}, values, {ARGUMENTS: each})


def _argument(key: str, value: Any, *, is_first: bool) -> GoScope:
    is_text, is_bool = isinstance(value, str), isinstance(value, bool)
    conditions = {
        "$isFirst": is_first,
        'eq (printf "%T" $value) "string"': is_text,
        'eq (printf "%T" $value) "bool"': is_bool,
    }
    values = {
        "$key": Printable(key),
        "json $value": Printable(value, JSON_FORMS),
        "$value": Printable(value, (AS_IT_IS,) if is_text else (PYTHON_BOOL,) if is_bool else ()),
    }
    return GoScope(conditions, values, key="$key")


def _tool(tool: dict[str, Any], k: int) -> GoScope:
    function = tool["function"]
    schema = function["parameters"]
    values = {
        WHOLE_TOOL: Printable(tool, JSON_FORMS),
        "$function": Printable(function, JSON_FORMS),
        "$schema": Printable(schema, JSON_FORMS),
        "print $p.Properties": Printable(schema["properties"], JSON_FORMS),
        "$f.Name": Printable(function["name"]),
        "$f.Description": Printable(function["description"]),
        "json $f.Description": Printable(function["description"], (JSON,)),
    }
    each = [_property(key, schema, is_first=n == 0) for n, key in enumerate(schema["properties"])]
    is_described = any(it.conditions["$property.Description"] for it in each[:1])
    conditions = {"$k": k > 0, "$p.Properties": bool(each), "$firstDescription": is_described}
    return GoScope(conditions, values, {PROPERTIES: each})


def _property(key: str, parent: dict[str, Any], *, is_first: bool) -> GoScope:
    schema = parent["properties"][key]
    conditions = {
        "$isFirst": is_first,
        "$isRequired": key in parent["required"],
        "$property.Description": "description" in schema,
    }
    values = {
        "$key": Printable(key),
        "$property.Description": Printable(schema.get("description", "")),
        "$property": Printable(schema, (TYPESCRIPT,)),
    }
    return GoScope(conditions, values, key="$key")
