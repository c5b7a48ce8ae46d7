"""A vocabulary as llama.cpp takes it: one distinct token for each row of the embedding."""

from dataclasses import dataclass, field
from enum import IntEnum

from gguf_tools.container.values import Kind, Metadata, Value, array, natural
from gguf_tools.errors import Error, some

from .files import AddedToken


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
            is_control = token.special or (
                token.content.startswith(("<|", "<｜")) and token.content.endswith(("|>", "｜>"))
            )
            self.types[at] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED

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
        if not drop_extra:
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
        tokens = [self._filler(at) if text is None else text for at, text in enumerate(texts)]
        keys = self.keys | {"tokens": array(Kind.STRING, tokens), "token_type": array(Kind.INT32, types)}
        return {f"tokenizer.ggml.{key}": it if isinstance(it, Value) else natural(it) for key, it in keys.items()}

    def _filler(self, at: int) -> str:
        text = f"[PAD{at}]"
        while text in self.ids:  # llama.cpp aborts on a repeated token
            text += "_"
        return text
