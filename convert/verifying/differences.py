"""What differs between a file and its source, and which of that the user has accepted."""

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gguf_tools.common.diagnostics import Diagnostic, Severity


@dataclass(frozen=True)
class Mismatch:
    """One way in which a file is not what its source gives."""

    names: tuple[str, ...]  # the tensors and keys that it is about, the likeliest first; any of them accepts it
    text: str
    is_fault: bool = True  # if not, it is only a warning
    is_declared: bool = False  # a conversion of the source refuses it by this name, so the file may record it
    is_chosen: bool = False  # only the file's author can have made it, so it is accepted as it is
    is_of_tokens: bool = False  # texts get other tokens, which shows in every runtime


def declared(diagnostics: Iterable[Diagnostic]) -> list[Mismatch]:
    """The major differences that every file of the source has, each under its name for `--accept`."""
    major = [each for each in diagnostics if each.severity == Severity.MAJOR]
    return [Mismatch((each.code,), f"{each.code}: {each.text}", is_declared=True) for each in major]


def minor(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """The minor differences that every file of the source has."""
    return [each for each in diagnostics if each.severity == Severity.MINOR]


def is_accepted(difference: Mismatch, patterns: Sequence[str]) -> bool:
    """Whether a glob of `--accept` matches one of its names, with or without `.weight`."""
    spellings = [spelling for name in difference.names for spelling in (name, name.removesuffix(".weight"))]
    return any(fnmatch.fnmatchcase(spelling, pattern) for pattern in patterns for spelling in spellings)
