"""What a command has to say besides its result. Programs go by a diagnostic's code and subject, never by its text."""

from dataclasses import dataclass
from enum import StrEnum


class Severity(StrEnum):
    """How the file's behaviour relates to its source's. See docs/accepting.md."""

    NOTE = "note"  # it behaves as its source, or as the user asked
    MINOR = "minor"  # only unusual input differs, or by less than Q8_0's rounding
    MAJOR = "major"  # ordinary input gives another result, so the file is written only with `--accept CODE`


@dataclass(frozen=True)
class Diagnostic:
    """One warning. The code names its kind, and the subject the key, tensor, token, file or option that it is about."""

    code: str
    subject: str
    text: str
    severity: Severity

    def __str__(self) -> str:
        return self.text


def note(code: str, subject: str, text: str) -> Diagnostic:
    """Something worth knowing that does not make the file differ from its source."""
    return Diagnostic(code, subject, text, Severity.NOTE)


def minor_difference(code: str, subject: str, text: str) -> Diagnostic:
    """A difference from the source that ordinary input does not show. gguf-verify lists it."""
    return Diagnostic(code, subject, text, Severity.MINOR)


def major_difference(code: str, subject: str, text: str) -> Diagnostic:
    """A difference that ordinary input shows, and that no file can avoid. `code` is what users give to `--accept`.

    The text says what differs and by how much. It goes into the file and its card, so it holds no local path.
    """
    return Diagnostic(code, subject, text, Severity.MAJOR)
