"""Match the tensor patterns that users give."""

import fnmatch
import re
from collections.abc import Collection

from .errors import Error, some


def matching(option: str, pattern: str, names: Collection[str], kind: str = "tensor") -> set[str]:
    """The names that the `pattern` given to `option` matches. Raises Error if there are none.

    A pattern is a glob if, as one, it matches a whole name; otherwise a regular expression, found anywhere.
    Globs come first, so that `blk.1.*` leaves `blk.10` alone; expressions are what llama-quantize's users write.
    """
    glob = re.compile(fnmatch.translate(pattern))
    found = {name for name in names if glob.match(name) or glob.match(name.removesuffix(".weight"))}
    if not found and pattern:
        try:
            found = set(filter(re.compile(pattern).search, names))
        except re.error:
            found = set()
    if not found:
        raise Error(
            f"{option} '{pattern}' matches no {kind}. Give a glob or a regular expression for names like "
            f"{some(layer_patterns(names), 6)}."
        )
    return found


def layer_patterns(names: Collection[str]) -> list[str]:
    """Shorten a list of names by writing `*` for each layer number."""
    return list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names))
