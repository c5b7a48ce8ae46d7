"""Compare a runtime's tokens with the source's."""

from collections.abc import Mapping, Sequence

from ...text.chunks import AddedTokens
from ..vocabulary import UNUSUAL_TEXTS
from .session import Differs, NotShown, Session


def check_tokens(
    source: Mapping[str, list[int]],
    verified: Mapping[str, list[int]],
    added: AddedTokens,
    causes: Sequence[str],
    session: Session,
) -> None:
    """`verified` has the file's tokens in our own llama.cpp. `causes` are the names that accept a difference there."""
    found = {text: session.tokens(text) for text in source}

    def gives(text: str, tokens: list[int]) -> bool:
        return found[text].total == len(tokens) and found[text].own in (None, tokens, added.removed_from(tokens))

    if wrong := [text for text in source if not gives(text, source[text])]:
        ordinary = [text for text in wrong if text not in UNUSUAL_TEXTS]
        own = [text for text in ordinary if not gives(text, verified[text])]
        example = (own or ordinary or wrong)[0]
        text = f"{len(wrong)} of {len(source)} texts get other tokens than in the source, such as {example[:60]!r}."
        raise Differs(text, () if own else causes, is_minor=not ordinary)
    if any(each.own is None for each in found.values()):
        raise NotShown("It shows only the number of a text's tokens, which is right.")
