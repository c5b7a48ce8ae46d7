"""A tiktoken rank file, as Kimi ships it. Its pre-tokenizer is in the model's Python code, which is never run."""

import base64

from gguf_tools.common.diagnostics import Diagnostic
from gguf_tools.common.errors import Error
from gguf_tools.runtimes.pre_tokenizers import pre_tokenizer_named
from gguf_tools.storage.documents import read_text

from .byte_level import byte_level_vocabulary, implied_merges
from .files import TokenizerFiles, token_ids
from .recognition import check_splitting
from .vocabulary import Vocabulary

NAMES = ("tiktoken.model",)
_PRE_TOKENIZER_OF_CLASS = {"TikTokenTokenizer": "kimi-k2"}
# Byte-level BPE spells each byte that has no visible character with one from U+0100 on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_SPELLING = {byte: 256 + place for place, byte in enumerate(_INVISIBLE)}
_LONGEST_TOKEN = 4096


def read(files: TokenizerFiles, name: str, pre_tokenizer: str | None, warnings: list[Diagnostic]) -> Vocabulary:
    """The vocabulary in the rank file `name`, with the merges that its ranks imply.

    Raises `Error` if it is damaged, or if neither `pre_tokenizer` nor the tokenizer's class says how text is split.
    """
    own = pre_tokenizer_named(_PRE_TOKENIZER_OF_CLASS.get(files.config.tokenizer_class or "", ""))
    if own:
        pre_tokenizer = pre_tokenizer or own.name
        check_splitting(own.patterns, pre_tokenizer, warnings)
    if not pre_tokenizer:
        raise Error(f"{name} does not say how text is split, and its class is not Kimi's. Pass --pre-tokenizer NAME.")
    lines = [line for line in read_text(files.folder.file(name)).splitlines() if line.strip()]
    ranks = {}
    try:
        for line in lines:
            encoded, rank = line.split()
            ranks[base64.b64decode(encoded, validate=True)] = int(rank)
    except ValueError as error:
        raise Error(f"{name} is damaged: a line is not a base64 token and its rank. Download it again.") from error
    return ranked_vocabulary(ranks, name, pre_tokenizer)


def ranked_vocabulary(ranks: dict[bytes, int], name: str, pre_tokenizer: str) -> Vocabulary:
    """The vocabulary whose ids are tiktoken's ranks. Raises `Error`, about the file `name`, if they are unsound."""
    ids = token_ids({token.decode("latin-1").translate(_SPELLING): at for token, at in ranks.items()}, name)
    if not ids or max(map(len, ids)) > _LONGEST_TOKEN:
        raise Error(f"{name} is empty, or has a token over the limit of {_LONGEST_TOKEN} bytes. Download it again.")
    return byte_level_vocabulary(ids, implied_merges(ids), pre_tokenizer)
