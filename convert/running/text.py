"""The tokenizer that a checkpoint came with."""

from collections.abc import Callable
from typing import Any

import tokenizers
import transformers
from gguf import TokenType

from gguf_tools.common.errors import Error
from gguf_tools.container.values import Metadata
from gguf_tools.storage.documents import read_text

from ..checkpoint.folder import Folder
from ..tokenizer.pre_tokenizers import PRE_TOKENIZERS
from ..tokenizer.sentencepiece_file import NAMES as SENTENCEPIECE_FILES
from ..tokenizer.tiktoken_file import NAMES as TIKTOKEN_FILES

Encode = Callable[[str], list[int]]


def source_tokenizer(folder: Folder, metadata: Metadata) -> Encode:
    """The model's own tokenizer, which adds its special tokens. No code from the folder is run."""
    if folder.has("tokenizer.json"):
        fast = tokenizers.Tokenizer.from_str(read_text(folder.file("tokenizer.json")))
        fast.no_truncation()
        fast.no_padding()
    elif any(map(folder.has, TIKTOKEN_FILES)):
        fast = _rebuilt_from_metadata(metadata)
    else:
        vocabulary_file = next(filter(folder.has, (*SENTENCEPIECE_FILES, "vocab.json", "vocab.txt")))
        home = folder.file(vocabulary_file).path.parent
        slow: Any = transformers.AutoTokenizer.from_pretrained(home, trust_remote_code=False)
        return lambda text: list(slow(text, verbose=False).input_ids)
    return lambda text: list(fast.encode(text).ids)


def _rebuilt_from_metadata(metadata: Metadata) -> Any:
    """A tiktoken model's own tokenizer is code in its folder, so an equal one is built from the GGUF keys."""
    tokens, kinds, merges, pre = (
        metadata[f"tokenizer.ggml.{key}"].decode() for key in ("tokens", "token_type", "merges", "pre")
    )
    patterns = next((known.patterns for known in PRE_TOKENIZERS if known.name == pre), None)
    if patterns is None:
        raise Error(f"Only llama.cpp has the pre-tokenizer '{pre}'. Add a tokenizer.json to the model.")
    ids = {text: token_id for token_id, text in enumerate(tokens)}
    fast = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [tuple(merge.split(" ")) for merge in merges]))
    steps = [tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    fast.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([*steps, byte_level])
    fast.add_special_tokens([text for text, kind in zip(tokens, kinds, strict=True) if kind == TokenType.CONTROL])
    return fast
