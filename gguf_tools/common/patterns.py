"""Match the tensor patterns that users give."""

import fnmatch
import json
import re
import sys
from collections.abc import Collection

from . import limits
from .errors import Error, some

_SEARCH = (
    "import json, re, sys; it, names = json.load(sys.stdin); print(json.dumps([*filter(re.compile(it).search, names)]))"
)


def matching(option: str, pattern: str, names: Collection[str], kind: str = "tensor") -> set[str]:
    """The names that the `pattern` given to `option` matches. Raises Error if there are none.

    A pattern is a glob if, as one, it matches a whole name; otherwise a regular expression, found anywhere.
    Globs come first, so that `blk.1.*` leaves `blk.10` alone; expressions are what llama-quantize's users write.
    """
    if len(pattern) > limits.MAX_PATTERN_LENGTH:
        raise Error(
            f"{option} '{pattern:.80}...' is over the limit of {limits.MAX_PATTERN_LENGTH} characters. Split it."
        )
    glob = re.compile(fnmatch.translate(pattern))
    found = {name for name in names if glob.match(name) or glob.match(name.removesuffix(".weight"))}
    if not found and pattern:
        found = searched(option, pattern, names)
    if not found:
        raise Error(
            f"{option} '{pattern:.200}' matches no {kind}. Give a glob or a regular expression for names like "
            f"{some(layer_patterns(names), 6)}."
        )
    return found


def searched(option: str, pattern: str, names: Collection[str]) -> set[str]:
    """The names in which a regular expression is found; none if it is invalid. Raises Error if that takes too long."""
    try:
        search = re.compile(pattern).search
    except (re.error, RecursionError, OverflowError):
        return set()
    if _is_surely_quick(pattern):
        return set(filter(search, names))
    import subprocess  # only a process can be stopped in the middle of a search

    command, request = [sys.executable, "-I", "-S", "-c", _SEARCH], json.dumps([pattern, list(names)]).encode()
    try:
        done = subprocess.run(
            command, input=request, capture_output=True, timeout=limits.MAX_PATTERN_SECONDS, check=True
        )
    except subprocess.SubprocessError:
        raise Error(
            f"{option} '{pattern:.200}' was not matched within the limit of {limits.MAX_PATTERN_SECONDS} s. "
            "Write it with fewer repetitions, and none inside another."
        ) from None
    return set(json.loads(done.stdout))


def _is_surely_quick(pattern: str) -> bool:
    """A search tries every way to match. Those multiply with each choice, and without bound in a repeated group."""
    if re.search(r"\)[*+{]|\(\?[^:]", pattern):
        return False
    repetitions, choices = sum(map(pattern.count, "*+?{")), (pattern.count("|") + 1) ** min(pattern.count("("), 20)
    return bool(16**repetitions * choices <= 16**3)


def layer_patterns(names: Collection[str]) -> list[str]:
    """Shorten a list of names by writing `*` for each layer number."""
    return list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names))
