"""From a folder's tokenizer files to llama.cpp's keys. The tokenizer does not depend on the architecture."""

from typing import Any

from gguf_tools.container.values import Metadata
from gguf_tools.errors import Error

from ..checkpoint.folder import Folder
from .byte_level import read_byte_level
from .files import TokenizerFiles, read_files
from .special import add_special_tokens
from .templates import template_keys
from .vocabulary import Vocabulary


def read_tokenizer(
    folder: Folder,
    config: dict[str, Any],
    rows: int,
    warnings: list[str],
    *,
    pre_tokenizer: str | None,
    drop_extra_tokens: bool,
) -> Metadata:
    """`rows` is the number of rows of the embedding."""
    files = read_files(folder)
    vocabulary = _vocabulary(files, pre_tokenizer, warnings)
    vocabulary.add(files.added_tokens())
    vocabulary.fit(rows, drop_extra_tokens, warnings)
    add_special_tokens(vocabulary, files, config, warnings)
    try:
        return vocabulary.encode(rows) | template_keys(folder, files.config)
    except UnicodeEncodeError as error:
        raise Error(f"The tokenizer holds {error.object[:40]!a}, which is not valid Unicode. Correct it.") from error


def _vocabulary(files: TokenizerFiles, pre_tokenizer: str | None, warnings: list[str]) -> Vocabulary:
    if files.pipeline is None:
        raise Error(f"{files.folder.label} has no tokenizer.json. Copy the tokenizer files of its base model there.")
    return read_byte_level(files.pipeline, pre_tokenizer, warnings)
