"""Calls to llama.cpp. Make them through `in_child`, since llama.cpp aborts on some bad files.

Each function imports llama_cpp itself, so that the parent process can name it without loading the library.
"""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gguf_tools.common.arrays import Floats

from ..text.chunks import token_spans
from . import recorded
from .measures import log_softmax

_LONGEST_PIECE = 1024  # bytes


@dataclass(frozen=True)
class Tokenized:
    """The tokens of each text, and the tokens that stop generation."""

    tokens: list[list[int]]
    stop_tokens: set[int]


@dataclass(frozen=True)
class Spelling:
    """The way from text to tokens, and back."""

    tokens: dict[str, list[int]]  # by text
    texts: list[str | None]  # for each sequence of tokens, a text that gives it, if one is found
    pieces: list[bytes]  # of each token of the vocabulary


@dataclass(frozen=True)
class Run:
    """A GGUF file, and the chunks to run it on."""

    path: Path
    chunks: list[list[int]]
    is_encoder: bool
    threads: int
    flash_attention: bool = False
    adapter: Path | None = None  # a LoRA adapter's file to apply


def tokenize(path: Path, texts: list[str]) -> Tokenized:
    """Tokenize texts with a file's vocabulary, special tokens included. No weight is loaded."""
    import llama_cpp

    model = load(path, vocab_only=True)
    stops = {token for token in range(model.n_vocab()) if llama_cpp.llama_vocab_is_eog(model._model.vocab, token)}
    return Tokenized([model.tokenize(text.encode(), add_bos=True, special=True) for text in texts], stops)


def spell(path: Path, texts: list[str], sequences: list[list[int]]) -> Spelling:
    """Tokenize the texts, and spell the sequences. No weight is loaded."""
    model = load(path, vocab_only=True)
    pieces = [_piece(model, token) for token in range(model.n_vocab())]

    def encode(text: str) -> list[int]:
        return list(model.tokenize(text.encode(), add_bos=True, special=True))

    def text_for(tokens: list[int]) -> str | None:
        """The tokenizer may add a first token, and a space."""
        spelled = (b"".join(pieces[it] for it in tokens[start:] if it < len(pieces)) for start in (1, 0))
        guesses = (text.removeprefix(space).decode(errors="replace") for text in spelled for space in (b"", b" "))
        return next((guess for guess in guesses if guess and encode(guess) == tokens), None)

    return Spelling({text: encode(text) for text in texts}, list(map(text_for, sequences)), pieces)


def _piece(model: Any, token: int) -> bytes:
    """The wrapper's own functions drop a token of over 32 bytes, or a first space."""
    import llama_cpp

    text = ctypes.create_string_buffer(_LONGEST_PIECE)
    length = llama_cpp.llama_token_to_piece(model._model.vocab, token, text, len(text), 0, True)
    return text.raw[: max(length, 0)]


def spell_vocabulary(path: Path, group: int) -> list[str]:
    """Texts that hold every token of a file's vocabulary, `group` in each. Bytes that are no text are left out."""
    model = load(path, vocab_only=True)
    pieces = [model.detokenize([token], special=True).decode(errors="ignore") for token in range(model.n_vocab())]
    return [" ".join(pieces[start : start + group]) for start in range(0, len(pieces), group)]


def record(run: Run, references: list[Path]) -> None:
    """Save each chunk's log-probabilities, or an encoder's states, as a .npy file."""
    for chunk, pieces, reference in zip(run.chunks, _outputs(run), references, strict=True):
        recorded.record(reference, len(chunk), pieces)


def compare(run: Run, references: list[Path]) -> Floats:
    """Compare each chunk's output with the saved one. Gives `token_measures`, or an encoder's `state_measures`."""
    rows: list[Floats] = []
    for chunk, pieces, reference in zip(run.chunks, _outputs(run), references, strict=True):
        rows += recorded.compared(reference, pieces, chunk, is_encoder=run.is_encoder)
    return np.concatenate(rows)


def last_outputs(run: Run, *, ranks: bool) -> list[Floats]:
    """For each chunk: the log-probabilities after its last token, all of an encoder's states, or a ranker's scores."""
    if ranks:
        return list(scores(run))
    return [recorded.last_of(pieces, is_encoder=run.is_encoder) for pieces in _outputs(run)]


def scores(run: Run) -> Floats:
    """What a reranker, or another classifier, gives for each chunk: a row with a score for each label."""
    import llama_cpp

    model = _open(run, embedding=True, pooling_type=llama_cpp.LLAMA_POOLING_TYPE_RANK)
    labels = llama_cpp.llama_model_n_cls_out(model.model)
    rows = []
    for chunk in run.chunks:
        _decode(model, _begin(model, chunk), 0)
        rows.append(_copied(llama_cpp.llama_get_embeddings_seq(model.ctx, 0), 1, labels))
    return np.concatenate(rows)


def load(path: Path, **options: Any) -> Any:
    """llama-cpp-python's model, with these of its options."""
    import llama_cpp

    # By default the Python wrapper would override these with numbers of its own.
    from_the_file: dict[str, Any] = {"yarn_attn_factor": -1.0, "yarn_beta_fast": -1.0, "yarn_beta_slow": -1.0}
    return llama_cpp.Llama(str(path), verbose=True, **from_the_file, **options)  # its log names the cause of a failure


def _outputs(run: Run) -> Iterator[Iterator[Floats]]:
    """For each chunk, its outputs in pieces of a few tokens."""
    import llama_cpp

    if run.is_encoder:
        model = _open(run, embedding=True, pooling_type=llama_cpp.LLAMA_POOLING_TYPE_NONE)
    else:
        model = _open(run, type_k=llama_cpp.GGML_TYPE_F32, type_v=llama_cpp.GGML_TYPE_F32)
    for chunk in run.chunks:
        yield _states(model, chunk) if run.is_encoder else _log_probabilities(model, chunk)


def _states(model: Any, chunk: list[int]) -> Iterator[Floats]:
    import llama_cpp

    _decode(model, _begin(model, chunk), 0)
    yield _copied(llama_cpp.llama_get_embeddings(model.ctx), len(chunk), llama_cpp.llama_model_n_embd_out(model.model))


def _log_probabilities(model: Any, chunk: list[int]) -> Iterator[Floats]:
    """llama.cpp holds a batch's logits twice, so it is given a piece at a time, unless tokens see later ones."""
    import llama_cpp

    tokens, width = _begin(model, chunk), model.n_vocab()
    is_causal = model.metadata.get(f"{model.metadata.get('general.architecture')}.attention.causal") != "false"
    is_causal = is_causal and not llama_cpp.llama_model_is_diffusion(model.model)
    for start, stop in token_spans(len(tokens), width) if is_causal else [(0, len(tokens))]:
        _decode(model, tokens[start:stop], start)
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(model.ctx), (stop - start, width))
        for first, last in token_spans(stop - start, width):
            yield log_softmax(logits[first:last])


def _open(run: Run, **mode: Any) -> Any:
    length = max(map(len, run.chunks))
    return load(run.path, n_ctx=length, n_batch=length, n_ubatch=length, **settings_of(run), **mode)


def settings_of(run: Run) -> dict[str, Any]:
    """Its options for `load`."""
    threads = {"n_threads": run.threads, "n_threads_batch": run.threads}
    return {"flash_attn": run.flash_attention, "lora_path": str(run.adapter) if run.adapter else None, **threads}


def last_logits(model: Any) -> Floats:
    """One row, for the last token that was run."""
    import llama_cpp

    return _copied(llama_cpp.llama_get_logits_ith(model.ctx, -1), 1, model.n_vocab())


def _begin(model: Any, chunk: list[int]) -> list[int]:
    """Empty the cache, run the encoder if there is one, and give the tokens for `_decode`.

    An encoder-decoder reads the chunk, and then predicts it from the start token and all its tokens but the first.
    """
    import llama_cpp

    model._ctx.kv_cache_clear()
    if llama_cpp.llama_model_has_encoder(model.model):
        model._batch.set_batch(chunk, n_past=0, logits_all=True)
        model._ctx.encode(model._batch)
        return [llama_cpp.llama_model_decoder_start_token(model.model), *chunk[1:]]
    return chunk


def _decode(model: Any, tokens: list[int], position: int) -> None:
    """Run tokens from this position on, with an output for each."""
    import llama_cpp

    if llama_cpp.llama_model_has_decoder(model.model):  # for llama.cpp, BERT is one too
        model._batch.set_batch(tokens, n_past=position, logits_all=True)
        model._ctx.decode(model._batch)


def _copied(pointer: Any, rows: int, width: int) -> Floats:
    return np.ctypeslib.as_array(pointer, (rows, width)).copy()
