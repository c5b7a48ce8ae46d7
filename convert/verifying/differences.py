"""What differs between a file and its source, and which of that the user has accepted."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Difference:
    """One way in which a file is not what its source gives."""

    names: tuple[str, ...]  # the tensors and keys that it is about, the likeliest first; any of them accepts it
    text: str
    is_fault: bool = True  # if not, it is only a warning


def is_accepted(difference: Difference, patterns: Sequence[str]) -> bool:
    """Whether a glob of `--accept` matches one of its names, with or without `.weight`."""
    spellings = [spelling for name in difference.names for spelling in (name, name.removesuffix(".weight"))]
    return any(fnmatch.fnmatchcase(spelling, pattern) for pattern in patterns for spelling in spellings)
