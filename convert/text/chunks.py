"""Text to run a model on, cut into chunks as llama.cpp's tools cut it."""

import contextlib
import io
import logging
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gguf_tools.common import limits
from gguf_tools.common.errors import Error
from gguf_tools.container.values import Metadata
from gguf_tools.options import PathLike
from gguf_tools.runtimes.architectures import architecture_name
from gguf_tools.storage.documents import read_text
from gguf_tools.storage.inputs import InputFile

from ..templates.chat_template import ChatTemplate, TemplateOverLimit, has_chat_template
from ..templates.conversations import JsonLine, holds_records, records_in, warn_if_json_lines

logger = logging.getLogger(__name__)

BUILT_IN_TEXT = Path(__file__).with_name("sample.txt")  # gguf-verify's, so it is no part of the calibration corpus
CONTEXT = 512
DEFAULT_CHUNKS = 64  # of GPTQ, and of generated text
_MOST_CHARACTERS_IN_A_TOKEN = 32  # on average; it only spares the tokenizer most of a very long file
_FEWEST_TOKENS = 8
_LOGITS_AT_ONCE = 1 << 24


# The chunks that a model has generated, by their length and number, while `generating_once` holds.
GENERATED_CHUNKS: ContextVar[dict[tuple[int, int], list[list[int]]] | None] = ContextVar("generated", default=None)


@contextlib.contextmanager
def generating_once() -> Iterator[None]:
    """For several calibrations of one model. Generating their text can take longer than they do."""
    before = GENERATED_CHUNKS.set({})
    try:
        yield
    finally:
        GENERATED_CHUNKS.reset(before)


@dataclass(frozen=True)
class AddedTokens:
    """What a tokenizer puts before and after every text, such as BOS and EOS."""

    opening: list[int]
    closing: list[int]

    @classmethod
    def of(cls, encode: Callable[[str], list[int]]) -> Self:
        """Find them by trying the tokenizer."""
        added, around_a_word = encode(""), encode("a")
        count = max(count for count in range(len(added) + 1) if added[:count] == around_a_word[:count])
        return cls(added[:count], added[count:])

    def removed_from(self, tokens: list[int]) -> list[int]:
        """The tokens of the text itself."""
        return tokens[len(self.opening) : len(tokens) - len(self.closing)]

    def as_prompt(self, tokens: list[int], bos: list[int]) -> list[int]:
        """The tokens with nothing after them, and opened only once, though a template may have opened them too."""
        own, opening = self.removed_from(tokens), self.opening or bos
        return own if own[: len(opening)] == opening else opening + own


def check_sample(text: PathLike | None, context: int | None, chunks: int | None) -> None:
    """Raise `Error` if the text cannot be read or is empty, or if the sizes of its chunks make no sense."""
    if (context or 2) < 2 or (chunks or 1) < 1:
        raise Error("The context must be 2 or more, and the number of chunks 1 or more.")
    if not text:
        return
    content = read_text(InputFile.at(Path(text)))
    if not content.strip():
        raise Error(f"{text} is empty. Give a longer text.")
    if holds_records(Path(text), content):
        for _ in records_in(Path(text), content):
            pass


def read_chunks(
    file: PathLike | None,
    encode: Callable[[str], list[int]],
    metadata: Metadata,
    context: int | None,
    max_chunks: int | None,
) -> list[list[int]]:
    """Tokenize a file, or else the built-in text, and `cut` it into chunks of `chunk_length` tokens.

    The conversations of a JSON Lines file are put in the model's chat template. Raises `Error` if one cannot be, or if
    the text is too short to measure anything.
    """
    check_sample(None, context, max_chunks)
    length = chunk_length(metadata, context)

    path = Path(file or BUILT_IN_TEXT)
    text = read_text(InputFile.at(path))
    most_characters = max_chunks * length * _MOST_CHARACTERS_IN_A_TOKEN if max_chunks else None
    if holds_records(path, text):
        text = _joined(records_in(path, text), metadata, most_characters)
        tokens = AddedTokens.of(encode).as_prompt(encode(text[:most_characters]), bos_of(metadata))
    else:
        warn_if_json_lines(path)
        tokens = encode(text[:most_characters])
    if len(tokens) < _FEWEST_TOKENS:
        raise Error(f"{file} gives only {len(tokens)} tokens. Give a longer text.")

    chunks = cut(tokens, metadata, length, max_chunks)
    logger.info("Cut %s into %d chunks of %d tokens", file or "the built-in text", len(chunks), len(chunks[0]))
    return chunks


def cut(tokens: list[int], metadata: Metadata, length: int, max_chunks: int | None) -> list[list[int]]:
    """Chunks of equal length. Tokens left over at the end are dropped, unless they fill no chunk at all.

    If the model's texts begin with BOS, so does each chunk, unless its second token is BOS.
    """
    starts = range(0, len(tokens) - length + 1, length)
    chunks = [tokens[start : start + length] for start in starts[:max_chunks]] or [tokens]
    if not _adds_bos(metadata):
        return chunks
    bos = tokens[0]
    return [chunk if chunk[1:2] == [bos] else [bos, *chunk[1:]] for chunk in chunks]


def chunk_length(metadata: Metadata, context: int | None) -> int:
    """`context` or its default, or the model's context length if that is less."""
    return min(context or CONTEXT, context_length(metadata))


def context_length(metadata: Metadata) -> int:
    """The most tokens that the model takes."""
    stated = metadata.get(f"{architecture_name(metadata)}.context_length")
    return CONTEXT if stated is None else int(stated.decode())


def bos_of(metadata: Metadata) -> list[int]:
    """BOS if the model's texts begin with it, or else nothing."""
    stated = metadata.get("tokenizer.ggml.bos_token_id")
    return [stated.decode()] if stated is not None and _adds_bos(metadata) else []


def token_spans(tokens: int, vocabulary: int) -> list[tuple[int, int]]:
    """Cut a chunk into (start, stop) pieces whose logits take at most 64 MiB, whatever the size of the vocabulary."""
    step = max(_LOGITS_AT_ONCE // vocabulary, 1)
    return [(start, min(start + step, tokens)) for start in range(0, tokens, step)]


def _joined(records: Iterable[JsonLine], metadata: Metadata, most_characters: int | None) -> str:
    """One text of the records, or of enough of them. A tokenizer in llama.cpp takes a new process for each text."""
    template = None
    text = io.StringIO()
    for record in records:
        if isinstance(record.content, str):
            text.write(f"{record.content}\n\n")
        elif not has_chat_template(metadata):
            raise Error(
                f"{record.place} is a conversation, and the model has no chat template. Give plain text, or records "
                'of the form {"text": "..."}.'
            )
        else:
            template = template or ChatTemplate(metadata)
            try:
                text.write(template.render(record.content))
            except TemplateOverLimit as error:
                raise Error(f"{record.place}: {error} Correct the template, or give plain text.") from error
            except Error as error:
                raise Error(f"{record.place}: {error} Correct the conversation, or remove the line.") from error
        if most_characters and text.tell() >= most_characters:
            break
        if text.tell() > limits.MAX_JSON_BYTES:  # a template can add much to each record
            raise Error(
                f"{record.place}: the text passes the limit of {limits.MAX_JSON_BYTES} characters. Give --chunks."
            )
    return text.getvalue()


def _adds_bos(metadata: Metadata) -> bool:
    stated = metadata.get("tokenizer.ggml.add_bos_token")
    return stated is not None and bool(stated.decode())
