"""What runs in the child process. References are .npy files: log-probabilities, or an encoder's states."""

import json
import pickle
import re
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gguf_tools.common.arrays import Floats

from .measures import log_softmax, token_measures


def _load(path: Path, **options: Any) -> Any:
    return llama_cpp.Llama(str(path), verbose=True, **options)  # its log names the cause of a failure


def vocabulary(path: Path, texts: list[str]) -> tuple[list[list[int]], set[int]]:
    """The tokens of each text, and the tokens that stop generation."""
    model = _load(path, vocab_only=True)
    stops = {at for at in range(model.n_vocab()) if llama_cpp.llama_vocab_is_eog(model._model.vocab, at)}
    return [model.tokenize(text.encode(), add_bos=True, special=True) for text in texts], stops


def _outputs(path: Path, windows: list[list[int]], is_encoder: bool, threads: int) -> Iterator[Floats]:
    length = len(windows[0])
    sizes = {"n_ctx": length, "n_batch": length, "n_ubatch": length, "n_threads": threads, "n_threads_batch": threads}
    kind = {"embedding": True, "pooling_type": 0} if is_encoder else {"logits_all": True, "type_k": 0, "type_v": 0}
    model = _load(path, **sizes, **kind)
    for window in windows:
        model.reset()
        if is_encoder:
            model.tokenize = lambda _text, window=window: window
            yield np.array(model.embed(""), np.float32)
        else:
            model.eval(window)
            yield log_softmax(model.scores[:length])


def record(path: Path, windows: list[list[int]], is_encoder: bool, threads: int, references: list[Path]) -> None:
    for output, reference in zip(_outputs(path, windows, is_encoder, threads), references, strict=True):
        np.save(reference, output)


def compare(path: Path, windows: list[list[int]], is_encoder: bool, threads: int, references: list[Path]) -> Floats:
    """A row for each token: see `token_measures`; for an encoder, the squared error and the squared size."""
    rows = []
    for window, found, reference in zip(windows, _outputs(path, windows, is_encoder, threads), references, strict=True):
        expected = np.load(reference)
        if found.shape != expected.shape:
            raise ValueError(
                f"the file gives {found.shape[1]} values for each token, and the source {expected.shape[1]}"
            )
        squares = np.stack([((found - expected) ** 2).sum(1), (expected**2).sum(1)], 1) if is_encoder else None
        rows.append(token_measures(expected, found, window) if squares is None else squares)
    return np.concatenate(rows)


def rendered(template: str, conversations: list[list[dict[str, str]]]) -> list[str]:
    """A template comes from the model, so it runs in a sandbox."""

    def refuse(message: str) -> None:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = json.dumps
    names = {
        "bos_token": "<BOS>",
        "eos_token": "<EOS>",
        "raise_exception": refuse,
        "strftime_now": datetime(2025, 1, 1).strftime,
    }
    texts = []
    for messages in conversations:
        try:
            # transformers' own tag marks the assistant's text, and prints nothing.
            plain = re.sub(
                r"(\{%-?\s*)(end)?generation", lambda it: it[1] + ("endif" if it[2] else "if true"), template
            )
            texts.append(sandbox.from_string(plain).render(messages=messages, add_generation_prompt=True, **names))
        except Exception as error:
            texts.append(f"fails with {type(error).__name__}")
    return texts


if __name__ == "__main__":
    function, arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[2]).write_bytes(pickle.dumps(globals()[function](*arguments)))
