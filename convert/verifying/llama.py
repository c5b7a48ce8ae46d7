"""Calls to llama.cpp. Make them through `runtime.in_child`, since llama.cpp aborts on some bad files.

Each function imports llama_cpp itself, so that the parent process can name it without loading the library.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gguf_tools.common.arrays import Floats

from .measures import log_softmax, state_measures, token_measures


@dataclass(frozen=True)
class Tokenized:
    """The tokens of each text, and the tokens that stop generation."""

    tokens: list[list[int]]
    stop_tokens: set[int]


@dataclass(frozen=True)
class Run:
    """A GGUF file, and the chunks to run it on."""

    path: Path
    chunks: list[list[int]]
    is_encoder: bool
    threads: int
    flash_attention: bool = False


def tokenize(path: Path, texts: list[str]) -> Tokenized:
    """Tokenize texts with a file's vocabulary, special tokens included. No weight is loaded."""
    import llama_cpp

    model = _load(path, vocab_only=True)
    stops = {token for token in range(model.n_vocab()) if llama_cpp.llama_vocab_is_eog(model._model.vocab, token)}
    return Tokenized([model.tokenize(text.encode(), add_bos=True, special=True) for text in texts], stops)


def spell_vocabulary(path: Path, group: int) -> list[str]:
    """Texts that hold every token of a file's vocabulary, `group` in each. Bytes that are no text are left out."""
    model = _load(path, vocab_only=True)
    pieces = [model.detokenize([token], special=True).decode(errors="ignore") for token in range(model.n_vocab())]
    return [" ".join(pieces[start : start + group]) for start in range(0, len(pieces), group)]


def record(run: Run, references: list[Path]) -> None:
    """Save each chunk's log-probabilities, or an encoder's states, as a .npy file."""
    for output, reference in zip(_outputs(run), references, strict=True):
        np.save(reference, output)


def compare(run: Run, references: list[Path]) -> Floats:
    """Compare each chunk's output with the saved one. Gives `token_measures`, or an encoder's `state_measures`."""
    rows = []
    for chunk, found, reference in zip(run.chunks, _outputs(run), references, strict=True):
        expected = np.load(reference)
        if found.shape != expected.shape:
            raise ValueError(
                f"the file gives {found.shape[1]} values for each token, and the source {expected.shape[1]}"
            )
        rows.append(state_measures(expected, found) if run.is_encoder else token_measures(expected, found, chunk))
    return np.concatenate(rows)


def _load(path: Path, **options: Any) -> Any:
    import llama_cpp

    # By default the Python wrapper would override these with numbers of its own.
    from_the_file: dict[str, Any] = {"yarn_attn_factor": -1.0, "yarn_beta_fast": -1.0, "yarn_beta_slow": -1.0}
    return llama_cpp.Llama(str(path), verbose=True, **from_the_file, **options)  # its log names the cause of a failure


def _outputs(run: Run) -> Iterator[Floats]:
    import llama_cpp

    length = len(run.chunks[0])
    sizes = {"n_ctx": length, "n_batch": length, "n_ubatch": length}
    threads = {"n_threads": run.threads, "n_threads_batch": run.threads}
    if run.is_encoder:
        mode = {"embedding": True, "pooling_type": llama_cpp.LLAMA_POOLING_TYPE_NONE}
    else:
        mode = {"logits_all": True, "type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
    model = _load(run.path, flash_attn=run.flash_attention, **sizes, **threads, **mode)
    for chunk in run.chunks:
        model.reset()
        if run.is_encoder:
            model.tokenize = lambda _text, chunk=chunk: chunk  # `embed` takes only text
            yield np.array(model.embed(""), np.float32)
        else:
            model.eval(chunk)
            yield log_softmax(model.scores[:length])
