"""Text to run a model on, cut into chunks as llama.cpp's tools cut it."""

import logging
from collections.abc import Callable
from pathlib import Path

from gguf_tools.common.errors import Error
from gguf_tools.container.values import Metadata
from gguf_tools.options import PathLike
from gguf_tools.runtimes.architectures import architecture_name
from gguf_tools.storage.documents import read_text
from gguf_tools.storage.inputs import InputFile

logger = logging.getLogger(__name__)

BUILT_IN_TEXT = Path(__file__).with_name("sample.txt")
CONTEXT = 512
_MOST_CHARACTERS_IN_A_TOKEN = 32  # on average; it only spares the tokenizer most of a very long file
_FEWEST_TOKENS = 8
_LOGITS_AT_ONCE = 1 << 24


def check_sample(text: PathLike | None, context: int | None, chunks: int | None) -> None:
    """Raise `Error` if the text cannot be read or is empty, or if the sizes of its chunks make no sense."""
    if (context or 2) < 2 or (chunks or 1) < 1:
        raise Error("The context must be 2 or more, and the number of chunks 1 or more.")
    if text and not read_text(InputFile.at(Path(text))).strip():
        raise Error(f"{text} is empty. Give a longer text.")


def read_chunks(
    file: PathLike | None,
    encode: Callable[[str], list[int]],
    metadata: Metadata,
    context: int | None,
    max_chunks: int | None,
) -> list[list[int]]:
    """Tokenize a file, or else the built-in text, and cut it into chunks of equal length.

    A chunk has `context` tokens, or the model's context length if that is less. Tokens left over at the end are
    dropped, unless the text fills no chunk at all. If the model's texts begin with BOS, so does each chunk.
    Raises `Error` if the text is too short to measure anything.
    """
    check_sample(None, context, max_chunks)
    length = min(context or CONTEXT, _context_length(metadata))

    text = read_text(InputFile.at(Path(file or BUILT_IN_TEXT)))
    if max_chunks:
        text = text[: max_chunks * length * _MOST_CHARACTERS_IN_A_TOKEN]
    tokens = encode(text)
    if len(tokens) < _FEWEST_TOKENS:
        raise Error(f"{file} gives only {len(tokens)} tokens. Give a longer text.")

    starts = range(0, len(tokens) - length + 1, length)
    chunks = [tokens[start : start + length] for start in starts[:max_chunks]] or [tokens]
    if _adds_bos(metadata):
        chunks = [[tokens[0], *chunk[1:]] for chunk in chunks]
    logger.info("Cut %s into %d chunks of %d tokens", file or "the built-in text", len(chunks), len(chunks[0]))
    return chunks


def token_spans(tokens: int, vocabulary: int) -> list[tuple[int, int]]:
    """Cut a chunk into (start, stop) pieces whose logits take at most 64 MiB, whatever the size of the vocabulary."""
    step = max(_LOGITS_AT_ONCE // vocabulary, 1)
    return [(start, min(start + step, tokens)) for start in range(0, tokens, step)]


def _context_length(metadata: Metadata) -> int:
    stated = metadata.get(f"{architecture_name(metadata)}.context_length")
    return CONTEXT if stated is None else int(stated.decode())


def _adds_bos(metadata: Metadata) -> bool:
    stated = metadata.get("tokenizer.ggml.add_bos_token")
    return stated is not None and bool(stated.decode())
