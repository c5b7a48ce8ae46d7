"""The keys in which a file records the differences from its source that were accepted. Runtimes ignore them."""

from collections.abc import Iterable

from ..common.diagnostics import Diagnostic, Severity
from ..container.values import Kind, Metadata, array, value_at

NAMES_KEY = "hf2gguf.accepted.names"
DESCRIPTIONS_KEY = "hf2gguf.accepted.descriptions"
NEEDLESS_ACCEPT = "needless-accept"  # the code of the note on an accepted name that matches nothing


def described(diagnostics: Iterable[Diagnostic]) -> dict[str, str]:
    """The description of each major difference among these, by its name."""
    texts: dict[str, list[str]] = {}
    for each in dict.fromkeys(diagnostics):
        if each.severity == Severity.MAJOR:
            texts.setdefault(each.code, []).append(each.text)
    return {name: " ".join(each) for name, each in texts.items()}


def accepted_keys(diagnostics: Iterable[Diagnostic]) -> Metadata:
    """The keys that record the major differences among these: none, if there are none."""
    if not (texts := described(diagnostics)):
        return {}
    return {NAMES_KEY: array(Kind.STRING, list(texts)), DESCRIPTIONS_KEY: array(Kind.STRING, list(texts.values()))}


def read_accepted(metadata: Metadata) -> dict[str, str]:
    """The description of each difference that the file records, by its name."""
    names, descriptions = value_at(metadata, NAMES_KEY), value_at(metadata, DESCRIPTIONS_KEY)
    if not (isinstance(names, list) and isinstance(descriptions, list)):
        return {}
    return {str(name): str(description) for name, description in zip(names, descriptions, strict=False)}
