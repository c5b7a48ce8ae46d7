"""Tell whether llama.cpp can use a chat template.

jinja2 cannot judge that. llama.cpp has a dialect of its own, with other filters for each type of value, and it is
lenient where Jinja is not. Nor could jinja2 be held to a limit on time and memory without a process of its own.
"""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

from ...common.diagnostics import Diagnostic, note
from ...container.values import Kind, Metadata
from ..chat_templates import TEMPLATE_KEY
from .library import FILTERS, TESTS, Failure
from .rendering import render
from .syntax import Program, Refused, parse

MISSPELT = "template-misspelt-name"
_MAX_CHARACTERS = 1 << 20  # ours; real templates are some fifty times shorter
_LEAST_LIKENESS = 0.8  # `lenght` has 0.83 with `length`, and `fromjson` 0.71 with `tojson`
_MOST_NAMES_SHOWN = 8
_JINJA_ALONE = ("escape", "escaped", "filter", "le", "format", "round", "striptags", "wordwrap")
_CHATS = (("user",), ("user", "assistant", "user"), ("system", "user", "assistant", "user"))


class _Verdict(NamedTuple):
    fault: str | None = None
    doubts: tuple[tuple[str, str], ...] = ()  # each a code and a clause


def template_faults(metadata: Metadata) -> list[str]:
    """A problem for each chat template that llama.cpp cannot parse, and for a default one that it cannot render."""
    return [
        f"llama.cpp cannot {verdict.fault.replace('KEY', key[:200], 1)}. Give a corrected template with "
        f"--chat-template-file, or none with --remove-metadata {key:.200}."
        for key, verdict in _verdicts(metadata)
        if verdict.fault
    ]


def template_warnings(metadata: Metadata) -> list[Diagnostic]:
    """What llama.cpp would fail on in some chats, with templates that have no fault."""
    return [
        note(code, key, f"The chat template in {key:.200} {clause}.")
        for key, verdict in _verdicts(metadata)
        for code, clause in verdict.doubts
    ]


def syntax_error(template: str) -> str | None:
    """What is wrong with a template, and on which line; None if it parses."""
    program = _parsed(template)
    return program if isinstance(program, str) else None


def _verdicts(metadata: Metadata) -> Iterator[tuple[str, _Verdict]]:
    for key, value in metadata.items():
        if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}."):
            if value.kind == Kind.STRING:
                yield key, _verdict(value.decode(), is_default=key == TEMPLATE_KEY)
            else:
                yield key, _Verdict("parse the chat template in KEY: it is not a string")


def _parsed(template: str) -> Program | str:
    if len(template) > _MAX_CHARACTERS:
        return f"it has {len(template)} characters, over the limit of {_MAX_CHARACTERS}"
    try:
        return parse(template)
    except Refused as refusal:
        return _placed(refusal.args[0], template, refusal.args[1])
    except RecursionError:
        return "it is nested too deeply"


def _placed(cause: object, template: str, position: int | None) -> str:
    line = template.count("\n", 0, position or 0) + 1
    return f"{cause}, on line {line}"


@lru_cache(maxsize=16)
def _verdict(template: str, *, is_default: bool) -> _Verdict:
    """A named template is for tools or documents, so no plain chat can try it."""
    program = _parsed(template)
    if isinstance(program, str):
        return _Verdict(f"parse the chat template in KEY: {program}")
    doubts = list(_unknown_names(program))[:_MOST_NAMES_SHOWN]
    failure = _decisive_failure(program) if is_default else None
    if failure:
        cause = _placed(failure, template, failure.position)
        if failure.is_final or not (failure.is_deliberate and failure.wants_input):
            return _Verdict(f"render the chat template in KEY: {cause}")
        doubts.append(("template-needs-input", f"needs more than a plain chat, as it does in transformers: {cause}"))
    return _Verdict(doubts=tuple(doubts))


def _unknown_names(program: Program) -> Iterator[tuple[str, str]]:
    for what, used, known in (("filter", program.filters, FILTERS), ("test", program.tests, TESTS)):
        for name in [name for name in used if name not in known][:_MOST_NAMES_SHOWN]:
            meant = name not in _JINJA_ALONE and get_close_matches(name[:80], sorted(known), 1, _LEAST_LIKENESS)
            clause = f"has the {what} '{name:.80}', which llama.cpp lacks, so a chat that reaches it fails"
            yield (MISSPELT, f"{clause}. The nearest is '{meant[0]}'") if meant else ("template-unknown-name", clause)


def _decisive_failure(program: Program) -> Failure | None:
    """A template may refuse some chats on purpose, and llama.cpp gives one without a system role no such message."""
    failures = []
    for roles in _CHATS:
        failure = _failure(program, roles, in_parts=False)
        if failure and not failure.is_final:  # llama.cpp gives the content in the form that the template takes
            other = _failure(program, roles, in_parts=True)
            failure = other if other is None or other.wants_input else failure
        if failure and (failure.is_final or not (failure.is_deliberate or "system" in roles)):
            return failure
        failures.append(failure)
    return failures[0] if all(failures) else None


def _failure(program: Program, roles: tuple[str, ...], *, in_parts: bool) -> Failure | None:
    def content(text: str) -> Any:
        return [{"type": "text", "text": text}] if in_parts else text

    messages = [{"role": role, "content": content(f"Message {number}.")} for number, role in enumerate(roles)]
    settings = {"add_generation_prompt": True, "enable_thinking": True, "bos_token": "<s>", "eos_token": "</s>"}
    try:
        render(program.body, {"messages": messages, **settings})
    except Failure as failure:
        return failure
    except Exception:  # beyond what is modelled here, so it gets the benefit of the doubt
        return None
    return None
