"""What the checks may ask of a runtime that has loaded a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from gguf_tools.common.arrays import Floats
from gguf_tools.container.parts import GgufModel

from ...templates.conversations import Conversation
from .pieces import Pieces

CONTEXT = 2048  # tokens; enough for all but an image
TOP_TOKENS = 20  # Ollama gives no more
# Only to tell a hang from slow work, such as reading a large file, or an image on one core with no SIMD.
_LEAST_PATIENCE, _BYTES_IN_A_SECOND = 900, 1e7


class Differs(Exception):
    """A behaviour is not the source's. The message is a sentence, and `names` accept it, beside its own name.

    A difference that only unusual text shows `is_minor`, as it is in a conversion: it is told, and needs no accepting.
    """

    def __init__(self, message: str, names: Sequence[str] = (), *, is_minor: bool = False) -> None:
        super().__init__(message)
        self.names, self.is_minor = tuple(names), is_minor


class NotShown(Exception):
    """A behaviour cannot be seen in this runtime, or with this model. The message is a sentence."""


@dataclass(frozen=True)
class Setup:
    """A text model to serve, with its side files."""

    model: GgufModel
    threads: int
    pieces: Pieces = field(default_factory=Pieces)
    embeds: bool = False  # it gives embeddings or scores, and generates nothing
    ranks: bool = False  # it gives scores
    context: int = CONTEXT
    adapter: Path | None = None
    projector: Path | None = None
    drafts: bool = False  # with its own MTP layers, or else with the `mtp_head`
    mtp_head: Path | None = None

    @property
    def size_bytes(self) -> int:
        """Of all its files."""
        paths = (*self.model.paths, self.adapter, self.projector, self.mtp_head)
        return sum(path.stat().st_size for path in paths if path)

    @property
    def patience(self) -> float:
        """The seconds after which a server that does not answer is taken to hang."""
        return _LEAST_PATIENCE + self.size_bytes / _BYTES_IN_A_SECOND


class Tokens(NamedTuple):
    """What a runtime makes of a text."""

    total: int  # with those that it puts around a text
    own: list[int] | None  # with or without those; None if it shows none


class Prediction(NamedTuple):
    """The likeliest next tokens."""

    log_probabilities: list[tuple[int | None, float]]  # None for a token whose text does not tell which it is
    prompt_tokens: int


class Continuation(NamedTuple):
    """What greedy sampling gives."""

    text: str  # with special tokens, but without the one that it stopped at
    has_stopped: bool


class Session(Protocol):
    """Each method raises `NotShown`, `Refused` or `ServerDown` if it has no result."""

    image_marker: str  # stands for the image in a prompt
    unmatched: dict[str, str]  # by feature: how this runtime is known to differ from the source

    def tokens(self, text: str) -> Tokens:
        """As it tokenizes a prompt or a text to embed."""

    def prompt(self, chat: Conversation, think: bool | None) -> str:
        """What it makes of a chat, before it adds BOS. With `think` None, the runtime chooses."""

    def predict(self, text: str | None, tokens: list[int] | None = None, image: bytes | None = None) -> Prediction:
        """After a raw prompt: the `tokens` if it takes those, or else the text."""

    def continuation(self, prompt: str, most: int) -> Continuation:
        """After a raw prompt, with the runtime's own stop tokens."""

    def stops_at(self, token: int) -> bool:
        """Whether generation ends when it is forced to write this token."""

    def embedding(self, text: str) -> Floats:
        """One row, or with no pooling one for each token."""

    def scores(self, query: str, documents: Sequence[str]) -> Floats:
        """One for each document, in their order."""

    def drafted(self, prompt: str, tokens: int) -> tuple[int, int]:
        """While it generates so many tokens: how many the MTP head proposed, and how many of those were accepted."""
