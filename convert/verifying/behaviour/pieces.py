"""The text of each token. Ollama names tokens by nothing else."""

from collections import Counter
from collections.abc import Iterable, Sequence


class Pieces:
    """`ids` has the tokens whose text is their own: it is whole characters, and no other token has it."""

    def __init__(self, pieces: Sequence[bytes] = ()) -> None:
        self._pieces = pieces
        texts = [piece.decode(errors="replace") for piece in pieces]
        counts = Counter(texts)
        self.ids = {text: at for at, text in enumerate(texts) if text and counts[text] == 1 and "\ufffd" not in text}
        self.partial = [at for at, text in enumerate(texts) if "\ufffd" in text]  # they hold a part of a character

    def text(self, tokens: Iterable[int]) -> str:
        """The tokens' texts, joined."""
        return b"".join(self._pieces[token] for token in tokens if token < len(self._pieces)).decode(errors="replace")
