"""A vocabulary as llama.cpp takes it: one distinct token for each row of the embedding."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from gguf_tools.common.errors import Error, some
from gguf_tools.container.values import Kind, Metadata, Value, array, natural

from .files import AddedToken

_LOOKS_SPECIAL = re.compile(r"<[|｜].*[|｜]>|<(start|end)_of_turn>")
# llama.cpp's chat parser must see Gemma 4's markers in the output, and control tokens are not printed.
_SHOWN = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
# Text-only Gemma 3 models are published with this token and no row for it.
_PLACEHOLDERS = {"<image_soft_token>"}
_UNREACHED = -1e9  # the score of a token that has none


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass
class Vocabulary:
    ids: dict[str, int]
    keys: dict[str, bool | int | str | Value]  # under `tokenizer.ggml.`
    types: dict[int, TokenType] = field(default_factory=dict)  # of the tokens that are not NORMAL
    scores: dict[int, float] | None = None
    # Defaults for what tokenizer_config.json may leave out: the token of each role, and those around each text.
    roles: dict[str, str] = field(default_factory=dict)
    wrapped_in: tuple[str, ...] = ()
    spell: Callable[[str, TokenType], str] | None = None  # from the tokenizer's text of a token to llama.cpp's
    added: set[int] = field(default_factory=set)

    def add(self, tokens: list[AddedToken]) -> None:
        texts = {at: text for text, at in self.ids.items()}
        if len(texts) < len(self.ids):
            shared = next(at for text, at in self.ids.items() if texts[at] != text)
            raise Error(f"The tokenizer gives the id {shared} to two tokens. Download or save it again.")
        for token in tokens:
            if not token.content:
                continue
            if token.id in texts and token.content not in self.ids:  # it takes over a reserved token's row
                del self.ids[texts[token.id]]
            at = self.ids.setdefault(token.content, token.id)
            if at not in texts:
                self.added.add(at)
            texts[at] = token.content
            if token.content in _SHOWN:
                self.types[at] = TokenType.USER_DEFINED
            elif token.special or _LOOKS_SPECIAL.fullmatch(token.content):
                self.types[at] = TokenType.UNKNOWN if self.types.get(at) == TokenType.UNKNOWN else TokenType.CONTROL
            elif at in self.added or "▁" not in token.content:  # else merges reach it, and it must print as spaces
                self.types.setdefault(at, TokenType.USER_DEFINED)

    def mark_special(self, text: str | None) -> None:
        if text in self.ids and text not in _SHOWN and self.types.get(self.ids[text]) != TokenType.UNKNOWN:
            self.types[self.ids[text]] = TokenType.CONTROL

    def fit(self, rows: int, drop_extra: bool, warnings: list[str]) -> None:
        extra = {text: at for text, at in self.ids.items() if at >= rows}
        if not extra:
            return
        listing = some(f"{text[:80]} (id {at})" for text, at in extra.items())
        if not self.added.issuperset(extra.values()):
            raise Error(
                f"The tokenizer has {len(self.ids)} tokens, but the embedding has {rows} rows: {listing} would have "
                "none. Use the tokenizer that was saved with these weights."
            )
        if not drop_extra and not _PLACEHOLDERS.issuperset(extra):
            raise Error(
                f"The embedding's {rows} rows end before the added {listing}. Resize the embedding, or leave such "
                "tokens out with --drop-extra-tokens."
            )
        warnings.append(f"Left out added tokens that have no embedding: {listing}.")
        for text in extra:
            del self.ids[text]

    def encode(self, rows: int) -> Metadata:
        texts: list[str | None] = [None] * rows
        types = [TokenType.UNUSED] * rows
        for text, at in self.ids.items():
            texts[at], types[at] = text, self.types.get(at, TokenType.NORMAL)
            if self.spell:
                texts[at] = self.spell(text, types[at])
        tokens = [self._filler(at) if text is None else text for at, text in enumerate(texts)]
        keys = self.keys | {"tokens": array(Kind.STRING, tokens), "token_type": array(Kind.INT32, types)}
        if self.spell and len(set(tokens)) < rows:
            raise Error("Two tokens differ only in how they mark a space, which llama.cpp cannot load. Remove one.")
        if self.scores is not None:
            keys["scores"] = array(Kind.FLOAT32, [self.scores.get(at, _UNREACHED) for at in range(rows)])
        return {f"tokenizer.ggml.{key}": it if isinstance(it, Value) else natural(it) for key, it in keys.items()}

    def _filler(self, at: int) -> str:
        text = f"[PAD{at}]"
        while text in self.ids:  # llama.cpp aborts on a repeated token
            text += "_"
        return text


def spaces_in_added(text: str, kind: TokenType) -> str:
    """llama.cpp looks for a user-defined token in the raw text, where spaces are not yet marked."""
    return text.replace("▁", " ") if kind == TokenType.USER_DEFINED else text
