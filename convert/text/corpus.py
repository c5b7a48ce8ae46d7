"""The built-in calibration corpus, in an order that gives each kind of text its share of any first part.

Language models wrote the pieces in `corpus/` for this project. To change them or their order, raise `OUTPUT_VERSION`.
"""

import itertools
import logging
import math
import tomllib
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from gguf_tools.container.values import Metadata

from ..templates.conversations import content_of
from ..templates.fallbacks import ChatWriter
from .chunks import AddedTokens, bos_of, chunk_length, cut
from .token_ends import TokenEnds, is_between_characters

logger = logging.getLogger(__name__)

CHATS = "chats"
SHARES = {"prose": 0.27, CHATS: 0.25, "languages": 0.23, "code": 0.18, "mathematics": 0.07}  # of the tokens
_FOLDER = Path(__file__).with_name("corpus")
_MOST_TOKENS_OF_A_DOCUMENT = 320  # in one turn, since a short piece in a script that is spelt in bytes has thousands
_TOKENS_TO_END_A_WORD = 4
_BREAK = "\n\n"


def corpus_chunks(
    encode: Callable[[str], list[int]], metadata: Metadata, context: int | None, count: int | None
) -> list[list[int]]:
    """The first `count` chunks, or all that there are. Only about as much is rendered and tokenized as they take."""
    length = chunk_length(metadata, context)
    wanted = count * length if count else math.inf
    upcoming, added, text, tokens = turns(metadata, length), AddedTokens.of(encode), "", list[int]()
    # A token to spare, as the last may merge with what follows. The sizes are estimates, so one round may not do.
    while len(tokens) <= wanted and (more := _taken(upcoming, 1.1 * wanted)):
        text += more
        tokens = added.as_prompt(encode(text), bos_of(metadata))
    chunks = cut(tokens, metadata, length, count)
    logger.info("Cut the built-in corpus into %d chunks of %d tokens", len(chunks), len(chunks[0]))
    return chunks


def corpus_text(metadata: Metadata) -> str:
    """All the text that `corpus_chunks` cuts at the default context. llama-imatrix needs --parse-special for it."""
    return _taken(turns(metadata, chunk_length(metadata, None)), math.inf)


def own_share(chunks: int) -> int:
    """The most of so many chunks that a user's text gives to GPTQ or a budget."""
    return math.ceil(chunks / 2)


def interleaved(own: list[list[int]], broad: list[list[int]]) -> list[list[int]]:
    """By quarters of the whole. The Fisher takes the first chunk of each, and would skip one of two that alternate."""
    step = max((len(own) + len(broad)) // 4, 1)
    runs = ([each[start : start + step] for start in range(0, len(each), step)] for each in (own, broad))
    return [chunk for pair in itertools.zip_longest(*runs, fillvalue=[]) for run in pair for chunk in run]


def turns(metadata: Metadata, length: int) -> Iterator[tuple[str, str, int]]:
    """The kind, the text and the estimated tokens of each stretch of the corpus, for chunks of `length` tokens.

    The kind that is furthest behind its share goes next, as in deficit round robin (Shreedhar and Varghese, 1995). A
    turn is at most that share of one chunk, or of a quarter of all before it, so early ones cut long pieces short.
    """
    ends_of, writer = TokenEnds(metadata), ChatWriter(metadata)
    queues: dict[str, deque[dict[str, Any]]] = {kind: deque(pieces(kind)) for kind in SHARES}
    taken = dict.fromkeys(SHARES, 0)
    while left := [kind for kind in SHARES if queues[kind]]:
        kind = min(left, key=lambda kind: taken[kind] / SHARES[kind])
        content = content_of(queues[kind].popleft(), f"The built-in corpus of {kind}")
        text = content if isinstance(content, str) else writer.write(content)
        most = math.ceil(SHARES[kind] * max(length, sum(taken.values()) / 4))
        first, rest, tokens = _split(text, ends_of, most if kind == CHATS else min(most, _MOST_TOKENS_OF_A_DOCUMENT))
        if rest.strip():  # a chat goes on in its next turn, or a few chunks would hold system prompts and no answer
            (queues[kind].appendleft if kind == CHATS else queues[kind].append)({"text": rest})
        taken[kind] += tokens + 1
        yield kind, first + _BREAK, tokens + 1


@cache
def pieces(kind: str) -> list[dict[str, Any]]:
    """Those of one kind, as they are stored: a `text`, or `messages` and any `tools`."""
    return list(tomllib.loads((_FOLDER / f"{kind}.toml").read_text(encoding="utf-8"))["piece"])


def _split(text: str, ends_of: TokenEnds, most: int) -> tuple[str, str, int]:
    """About `most` tokens, up to the end of a word if one is near; the rest; and the tokens that were taken."""
    data, tokens = text.encode(), 0
    for tokens, end in enumerate(ends_of(data), 1):
        is_due = tokens >= most + (0 if data[end : end + 1].isspace() else _TOKENS_TO_END_A_WORD)
        if is_due and is_between_characters(data, end):
            return data[:end].decode(), data[end:].decode(), tokens
    return text, "", tokens


def _taken(upcoming: Iterator[tuple[str, str, int]], tokens: float) -> str:
    texts = []
    for _, text, size in upcoming:
        texts.append(text)
        if (tokens := tokens - size) < 0:
            break
    return "".join(texts)
