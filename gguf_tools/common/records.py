"""What the reports of all commands share."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """The base of every report. It is frozen, and its JSON always has every field."""

    model_config = ConfigDict(frozen=True, defer_build=True, json_schema_serialization_defaults_required=True)


def readable(text: str) -> str:
    """Spell out the bytes of a name that are not UTF-8, which JSON cannot carry."""
    return text.encode(errors="backslashreplace").decode()
