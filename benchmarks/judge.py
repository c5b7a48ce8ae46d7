"""The KL divergence of a file in llama.cpp from its source in transformers, for each token of the held-out texts.

None of the product's code takes part. llama.cpp has its default settings, so its rounding of activations and of the KV
cache counts, as it does for a user.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
import torch
import transformers

from benchmarks import inputs
from benchmarks.measure import THREADS, WORK
from benchmarks.stored import digest
from benchmarks.texts import Chat, held_out_chats, held_out_texts

CONTEXT = 512
_CHUNKS_OF_A_TEXT = 2
_UNSCORED = 8  # the first tokens of a chunk, which have next to no context
_MOST_CHARACTERS_IN_A_TOKEN = 16
_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}  # Granite's own holds today's date

Divergences = dict[str, list[float]]  # for each text, the divergence at each scored position, in order


class Chunk(NamedTuple):
    text: str  # the name of the text that it is from
    tokens: list[int]
    scored: list[int]  # the positions whose predictions count


@cache
def held_out_chunks(model: str) -> list[Chunk]:
    tokenizer, chunks = transformers.AutoTokenizer.from_pretrained(inputs.smol(model)), []
    opening = tokenizer("").input_ids  # BOS, if the model has it
    length = CONTEXT - len(opening)
    for name, text in held_out_texts().items():
        enough = text[: _CHUNKS_OF_A_TEXT * CONTEXT * _MOST_CHARACTERS_IN_A_TOKEN]
        tokens = tokenizer(enough, add_special_tokens=False, verbose=False).input_ids
        for start in range(0, _CHUNKS_OF_A_TEXT * length, length):
            chunks.append(Chunk(name, opening + tokens[start : start + length], list(range(_UNSCORED, CONTEXT))))
    return chunks + [_chat_chunk(tokenizer, chat) for chat in held_out_chats()[:_CHUNKS_OF_A_TEXT]]


def _chat_chunk(tokenizer: Any, chat: Chat) -> Chunk:
    """A chat's beginning. Only what the assistant would generate is scored: its answers, and the token after each."""
    text = tokenizer.apply_chat_template([_SYSTEM, *chat], tokenize=False)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    scored, stop = [], 0
    for message in chat:
        start = text.index(message["content"], stop)
        stop = start + len(message["content"])
        if message["role"] == "assistant":
            within = [at for at, (first, last) in enumerate(encoded.offset_mapping) if first < stop and last > start]
            scored += range(within[0] - 1, min(within[-1] + 1, CONTEXT))
    return Chunk("Chats", encoded.input_ids[:CONTEXT], scored)


def judge_digest(model: str) -> str:
    """Of what a divergence depends on, other than the file and llama.cpp. A model's folder is named by its commit."""
    return digest(inputs.smol(model).name, transformers.__version__, held_out_chunks(model))


def reference(model: str) -> np.ndarray:
    """The source's log-probabilities at every scored position, computed in float32.

    They are kept as float16. Once they are normalized again, that changes a divergence only to second order.
    """
    path = WORK / f"reference-{model}-{judge_digest(model)}.npy"
    if not path.exists():
        for stale in WORK.glob(f"reference-{model}-*"):
            stale.unlink()
        transformers.logging.disable_progress_bar()
        source = transformers.AutoModelForCausalLM.from_pretrained(inputs.smol(model), dtype=torch.float32)
        with torch.inference_mode():
            rows = [
                source(torch.tensor([it.tokens]), use_cache=False).logits[0, it.scored].log_softmax(-1).half()
                for it in held_out_chunks(model)
            ]
        with path.with_suffix(".partial").open("wb") as file:
            np.save(file, torch.cat(rows).numpy())
        path.with_suffix(".partial").replace(path)
    return np.load(path, mmap_mode="c")


def divergences(model: str, path: Path) -> Divergences:
    with _context(path) as context:
        return divergences_of(model, (_logits(context, chunk) for chunk in held_out_chunks(model)))


def divergences_of(model: str, logits: Iterable[torch.Tensor]) -> Divergences:
    """From each chunk's logits at its scored positions."""
    found: Divergences = {}
    rows, start = reference(model), 0
    for chunk, own in zip(held_out_chunks(model), logits, strict=True):
        truth = torch.from_numpy(rows[start : start + len(chunk.scored)]).float().log_softmax(-1)
        start += len(chunk.scored)
        each = (truth - own.log_softmax(-1)).mul_(truth.exp()).sum(-1)
        if not each.isfinite().all():
            raise ArithmeticError(f"The logits for {chunk.text} are not finite")
        found.setdefault(chunk.text, []).extend(each.tolist())
    return found


@contextlib.contextmanager
def _context(path: Path) -> Iterator[Any]:
    """Through the C API, since `llama_cpp.Llama` has defaults of its own, such as no flash attention."""
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model:
        raise ValueError(f"llama.cpp cannot load {path}")
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = CONTEXT, THREADS, THREADS
    context = llama_cpp.llama_init_from_model(model, settings)
    try:
        if not context:
            raise ValueError(f"llama.cpp cannot run {path}")
        yield context
    finally:
        llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(model)


def _logits(context: Any, chunk: Chunk) -> torch.Tensor:
    """At the scored positions, in llama.cpp's own buffer."""
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
    batch, scored = llama_cpp.llama_batch_init(len(chunk.tokens), 0, 1), set(chunk.scored)
    batch.n_tokens = len(chunk.tokens)
    for at, token in enumerate(chunk.tokens):
        batch.token[at], batch.pos[at], batch.logits[at] = token, at, at in scored
        batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
    status = llama_cpp.llama_decode(context, batch)
    llama_cpp.llama_batch_free(batch)
    if status:
        raise ValueError(f"llama_decode returned {status}")
    width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(llama_cpp.llama_get_model(context)))
    return torch.from_numpy(np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(scored), width)))
