"""Text to run a model on, cut into windows as llama.cpp's tools cut it."""

from collections.abc import Callable
from pathlib import Path

from gguf_tools.common.errors import Error
from gguf_tools.container.values import Metadata
from gguf_tools.options import PathLike
from gguf_tools.runtimes.architectures import architecture_name
from gguf_tools.storage.documents import read_text
from gguf_tools.storage.inputs import InputFile

BUILT_IN_TEXT = Path(__file__).with_name("sample.txt")
CONTEXT = 512
_MOST_CHARACTERS_IN_A_TOKEN = 32  # on average; it only spares the tokenizer most of a very long file


def windows_of(
    file: PathLike | None,
    encode: Callable[[str], list[int]],
    metadata: Metadata,
    context: int | None,
    chunks: int | None,
) -> list[list[int]]:
    """Windows of equal length; a rest that fills none is dropped. Each begins with BOS if the model's texts do."""
    if (context or CONTEXT) < 2 or (chunks or 1) < 1:
        raise Error("The context must be 2 or more, and the number of chunks 1 or more.")
    key = f"{architecture_name(metadata)}.context_length"
    length = min(context or CONTEXT, metadata[key].decode() if key in metadata else CONTEXT)
    text = read_text(InputFile.at(Path(file or BUILT_IN_TEXT)))
    tokens = encode(text[: chunks * length * _MOST_CHARACTERS_IN_A_TOKEN] if chunks else text)
    if len(tokens) < 8:
        raise Error(f"{file} gives only {len(tokens)} tokens. Give a longer text.")
    windows = [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)] or [tokens]
    adds_bos = metadata.get("tokenizer.ggml.add_bos_token")
    return [[tokens[0], *window[1:]] if adds_bos and adds_bos.decode() else window for window in windows[:chunks]]
