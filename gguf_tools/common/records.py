"""What the reports of all commands share."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypedDict

from pydantic import BaseModel, ConfigDict

from .diagnostics import Diagnostic


class Record(BaseModel):
    """The base of every report. It is frozen, and its JSON always has every field."""

    model_config = ConfigDict(frozen=True, defer_build=True, json_schema_serialization_defaults_required=True)


def readable(text: str) -> str:
    """Spell out the bytes of a name that are not UTF-8, which JSON cannot carry."""
    return text.encode(errors="backslashreplace").decode()


class WarningFields(TypedDict):
    """The two fields in which a report gives its warnings: as sentences, and with their codes."""

    warnings: list[str]
    diagnostics: list[Diagnostic]


def warning_fields(found: Iterable[Diagnostic]) -> WarningFields:
    """Those fields, with each warning once."""
    distinct = dict.fromkeys(replace(each, subject=readable(each.subject), text=readable(each.text)) for each in found)
    return WarningFields(warnings=list(dict.fromkeys(each.text for each in distinct)), diagnostics=list(distinct))
