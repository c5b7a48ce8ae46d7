"""How the card's sections name files and models."""

from collections.abc import Callable, Iterable, Sequence

from .card import Card
from .manifest import Build, Origin
from .markdown import as_text


def link(build: Build) -> str:
    """To its file, or its first part."""
    name = build.files[0].name
    return f"[{name}]({name})" + (f" ({len(build.files)} parts)" if len(build.files) > 1 else "")


def named(group: Sequence[Build], among: Sequence[Build]) -> str:
    """In a word if they are all, and else one by one."""
    if group == among:
        return "all files"
    if group == [build for build in among if build.role == "model"]:
        return "all files of the text model"
    return ", ".join(f"`{build.files[0].name}`" for build in group)


def items(builds: Sequence[Build], texts_of: Callable[[Build], Iterable[str]]) -> str:
    """A list in which each text comes once, with the files that it is for."""
    texts = dict.fromkeys(text for build in builds for text in texts_of(build))
    groups = {text: [build for build in builds if text in texts_of(build)] for text in texts}
    return "\n".join(f"- {text} (For {named(group, builds)}.)" for text, group in groups.items())


def sentence(text: str) -> str:
    """As text, with one full stop."""
    return f"{as_text(text).removesuffix('.')}."


def cited(card: Card, origin: Origin, otherwise: str) -> str:
    """A link to a source's revision, if a reader can follow it."""
    address = f"https://huggingface.co/{origin.name}/tree/{origin.revision}"
    return f"[{as_text(origin.name)}]({address})" if card.provenance.is_published(origin) else otherwise
