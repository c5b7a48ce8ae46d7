"""Tell where a text's tokens end from the vocabulary alone, with no tokenizer."""

from collections.abc import Iterator

from gguf import Keys
from gguf.vocab import bytes_to_unicode

from gguf_tools.container.values import Metadata, value_at

_MOST_BYTES = 24  # few tokens are longer
_FROM_BYTE_LEVEL = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}


class TokenEnds:
    """Takes the longest token that matches, which gives about as many as BPE or Unigram do."""

    def __init__(self, metadata: Metadata) -> None:
        tokens: list[str] = value_at(metadata, Keys.Tokenizer.LIST) or []
        is_byte_level = value_at(metadata, Keys.Tokenizer.MODEL) == "gpt2"
        self._tokens = set(map(_byte_level_bytes if is_byte_level else _sentencepiece_bytes, tokens))
        self._longest = min(max(map(len, self._tokens), default=1), _MOST_BYTES)
        self._spells_bytes = is_byte_level or b"<0xFF>" in self._tokens

    def __call__(self, text: bytes) -> Iterator[int]:
        """The offset after each token of this UTF-8."""
        start = 0
        while start < len(text):
            end = min(start + self._longest, len(text))
            while end > start + 1 and text[start:end] not in self._tokens:
                end -= 1
            while not (self._spells_bytes or is_between_characters(text, end)):  # an unknown character is one token
                end += 1
            yield (start := end)


def is_between_characters(text: bytes, offset: int) -> bool:
    """Whether this UTF-8 can be cut here."""
    return offset >= len(text) or text[offset] & 0xC0 != 0x80


def _byte_level_bytes(token: str) -> bytes:
    """An added token is stored as it is spelt."""
    try:
        return token.translate(_FROM_BYTE_LEVEL).encode("latin-1")
    except UnicodeError:
        return token.encode(errors="replace")


def _sentencepiece_bytes(token: str) -> bytes:
    return token.replace("▁", " ").encode(errors="replace")
