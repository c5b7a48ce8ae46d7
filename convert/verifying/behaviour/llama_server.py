"""A session with llama.cpp's `llama-server`."""

import base64
import contextlib
import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.runtimes.installed import LOOPBACK

from ...templates.conversations import Conversation, Message
from .chats import thinking_variables
from .server import Server, serving
from .session import TOP_TOKENS, Continuation, Prediction, Setup, Tokens

_GREEDY = {"temperature": 0, "repeat_penalty": 1}
_CERTAIN = 1e4  # as a bias on a logit


class LlamaServer:
    """`Session` describes the methods."""

    def __init__(self, server: Server, setup: Setup) -> None:
        self._server, self._pieces = server, setup.pieces
        self.image_marker: str = server.ask("/props").get("media_marker", "<__media__>")
        self.unmatched: dict[str, str] = {}

    def tokens(self, text: str) -> Tokens:
        """With those that it puts around a text."""
        tokens = self._server.ask("/tokenize", {"content": text, "add_special": True})["tokens"]
        return Tokens(len(tokens), tokens)

    def prompt(self, chat: Conversation, think: bool | None) -> str:
        """It takes the request of /v1/chat/completions."""
        request = {"messages": list(map(_as_openai, chat.messages)), "chat_template_kwargs": thinking_variables(think)}
        return str(
            self._server.ask("/apply-template", request | ({"tools": chat.tools} if chat.tools else {}))["prompt"]
        )

    def predict(self, text: str | None, tokens: list[int] | None = None, image: bytes | None = None) -> Prediction:
        """A probability of zero comes as null."""
        prompt: Any = tokens or text
        if image:
            prompt = {"prompt_string": text, "multimodal_data": [base64.b64encode(image).decode()]}
        answer = self._complete(prompt, 1, n_probs=TOP_TOKENS)
        top = answer["completion_probabilities"][0]["top_logprobs"]
        found = [(it["id"], math.nan if it["logprob"] is None else it["logprob"]) for it in top]
        return Prediction(found, answer["tokens_evaluated"])

    def continuation(self, prompt: str, most: int) -> Continuation:
        """Its own text leaves special tokens out."""
        answer = self._complete(prompt, most, return_tokens=True)
        has_stopped = answer["stop_type"] == "eos"
        return Continuation(self._pieces.text(answer["tokens"][: -1 if has_stopped else None]), has_stopped)

    def stops_at(self, token: int) -> bool:
        """A bias forces it."""
        return bool(self._complete("Hello", 1, logit_bias=[[token, _CERTAIN]])["stop_type"] == "eos")

    def embedding(self, text: str) -> Floats:
        """Only this route also serves a model with no pooling."""
        return np.array(self._server.ask("/embedding", {"content": text})[0]["embedding"], np.float32)

    def scores(self, query: str, documents: Sequence[str]) -> Floats:
        """Of a classifier with several labels, it gives the first."""
        results = self._server.ask("/rerank", {"query": query, "documents": documents})["results"]
        return np.array([it["relevance_score"] for it in sorted(results, key=lambda it: it["index"])], np.float32)

    def drafted(self, prompt: str, tokens: int) -> tuple[int, int]:
        """It states neither if it drafted nothing."""
        timings = self._complete(prompt, tokens, ignore_eos=True)["timings"]
        return timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)

    def _complete(self, prompt: Any, most: int, **settings: Any) -> Any:
        """The server fails on an answer with half a character in it. Probabilities are those from before any bias."""
        whole = {"logit_bias": [[token, -_CERTAIN] for token in self._pieces.partial]}
        return self._server.ask("/completion", {"prompt": prompt, "n_predict": most} | _GREEDY | whole | settings)


def _as_openai(message: Message) -> Message:
    """A call's arguments are a string of JSON there."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _flags(setup: Setup) -> list[str | Path]:
    """Its defaults, as users have them, but on the CPU, for which the limits hold."""
    flags: list[str | Path] = ["--model", setup.model.paths[0].absolute(), "--jinja", "--no-warmup", "--device", "none"]
    flags += ["--ctx-size", str(setup.context), "--parallel", "1", "--threads", str(setup.threads)]
    if setup.embeds:
        flags += ["--reranking" if setup.ranks else "--embeddings"]
    if setup.adapter:  # it reads a list, as a line of CSV
        path = str(setup.adapter.absolute())
        flags += ["--lora", '"{}"'.format(path.replace('"', '""')) if "," in path else path]
    if setup.projector:
        flags += ["--mmproj", setup.projector.absolute(), "--no-mmproj-offload"]
    if setup.drafts:  # one token at each step, however unsure the head is, so that shares compare between builds
        flags += ["--spec-type", "draft-mtp", "--spec-draft-n-max", "1", "--spec-draft-p-min", "0"]
    if setup.mtp_head:
        flags += ["--model-draft", setup.mtp_head.absolute(), "--device-draft", "none"]
    return flags


@contextlib.contextmanager
def llama_server(program: Path, setup: Setup) -> Iterator[LlamaServer]:
    """Raises `ServerDown` if it does not load the files."""

    def command(port: int) -> list[str | Path]:
        return [program, *_flags(setup), "--host", LOOPBACK, "--port", str(port)]

    with tempfile.TemporaryDirectory() as home, serving(command, Path(home), setup.patience) as server:
        server.wait_for("/health")
        yield LlamaServer(server, setup)
