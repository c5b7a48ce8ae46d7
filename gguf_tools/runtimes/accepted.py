"""The keys in which a file records the differences from its source that were accepted. Runtimes ignore them."""

from collections.abc import Iterable

from ..common.diagnostics import Diagnostic
from ..container.values import Kind, Metadata, array, value_at

NAMES_KEY = "hf2gguf.accepted.names"
DESCRIPTIONS_KEY = "hf2gguf.accepted.descriptions"


def accepted_keys(differences: Iterable[Diagnostic]) -> Metadata:
    """The keys that record these differences: none, if there are none."""
    texts: dict[str, list[str]] = {}
    for difference in dict.fromkeys(differences):
        texts.setdefault(difference.code, []).append(difference.text)
    if not texts:
        return {}
    descriptions = [" ".join(each) for each in texts.values()]
    return {NAMES_KEY: array(Kind.STRING, list(texts)), DESCRIPTIONS_KEY: array(Kind.STRING, descriptions)}


def read_accepted(metadata: Metadata) -> dict[str, str]:
    """The description of each difference that the file records, by its name."""
    names, descriptions = value_at(metadata, NAMES_KEY), value_at(metadata, DESCRIPTIONS_KEY)
    if not (isinstance(names, list) and isinstance(descriptions, list)):
        return {}
    return {str(name): str(description) for name, description in zip(names, descriptions, strict=False)}
