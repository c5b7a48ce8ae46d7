"""A session with Ollama, which runs the file through the Modelfile that we write for it."""

import base64
import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.common.errors import Error
from gguf_tools.common.sizes import size_text
from gguf_tools.container.parts import read_model
from gguf_tools.ollama import modelfile_text, ollama_settings
from gguf_tools.ollama.obstacles import (
    OLLAMA,
    OWN_WORDPIECE,
    adapter_obstacle,
    has_own_wordpiece,
    obstacle,
    projector_obstacle,
)
from gguf_tools.runtimes.installed import Runtime, own_environment

from ...templates.conversations import Conversation, Message
from .server import Refused, Server, ServerDown, one_line, serving
from .session import TOP_TOKENS, Continuation, NotShown, Prediction, Setup, Tokens

_NAME = "verified"
_GREEDY = {"temperature": 0, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_RUNNER_DIED = re.compile(r"runner (process )?has|while running the model|EOF|connection re(set|fused)")


class Ollama:
    """`Session` describes the methods."""

    image_marker = "[img-0]"

    def __init__(self, server: Server, setup: Setup, unmatched: dict[str, str]) -> None:
        self._server, self._setup, self.unmatched = server, setup, unmatched

    def tokens(self, text: str) -> Tokens:
        """It has no route for this. But `context` has the tokens of the prompt and the answer, which "" ends."""
        if self._setup.embeds:
            return Tokens(self._ask("embed", {"input": text})["prompt_eval_count"], None)
        answer = self._ask("generate", {"prompt": text, "template": "{{ .Prompt }}"}, num_predict=1, stop=[""])
        return Tokens(answer["prompt_eval_count"], answer.get("context"))

    def prompt(self, chat: Conversation, think: bool | None) -> str:
        """Nothing is run."""
        request = {"messages": list(map(_as_ollama, chat.messages)), "tools": chat.tools, "think": think}
        answer = self._ask("chat", request | {"truncate": False, "_debug_render_only": True})
        if "_debug_info" not in answer:
            raise NotShown("This Ollama does not show its prompts.")
        return str(answer["_debug_info"]["rendered_template"])

    def predict(self, text: str | None, tokens: list[int] | None = None, image: bytes | None = None) -> Prediction:
        """It gives none with a stop token or half a character, so JSON is asked for. That leaves them as they are."""
        if text is None:
            raise NotShown("Ollama takes only text, and no text gives the sample's tokens.")
        request = {"prompt": text, "raw": True, "format": "json", "logprobs": True, "top_logprobs": TOP_TOKENS}
        images = {"images": [base64.b64encode(image).decode()]} if image else {}
        answer = self._ask("generate", request | images, num_predict=1, stop=[])
        if not answer.get("logprobs"):
            raise NotShown("This Ollama gives no probabilities.")
        ids, top = self._setup.pieces.ids, answer["logprobs"][0]["top_logprobs"]
        return Prediction([(ids.get(it["token"]), it["logprob"]) for it in top], answer["prompt_eval_count"])

    def continuation(self, prompt: str, most: int) -> Continuation:
        """The Modelfile's stop texts hold for a raw prompt too. `logprobs` has what a parser would hold back."""
        answer = self._ask("generate", {"prompt": prompt, "raw": True, "logprobs": True}, num_predict=most)
        text = "".join(it["token"] for it in answer.get("logprobs") or ()) or answer["response"]
        return Continuation(text, answer.get("done_reason") == "stop")

    def stops_at(self, token: int) -> bool:
        """It has no bias on logits."""
        raise NotShown("Ollama cannot be made to write a given token.")

    def embedding(self, text: str) -> Floats:
        """Always one row."""
        return np.array(self._ask("embed", {"input": text})["embeddings"], np.float32)

    def scores(self, query: str, documents: Sequence[str]) -> Floats:
        """It has no route for this."""
        raise NotShown("Ollama does not rank.")

    def drafted(self, prompt: str, tokens: int) -> tuple[int, int]:
        """It has no setting for this."""
        raise NotShown("Ollama does not draft with an MTP head.")

    def _ask(self, route: str, request: dict[str, Any], **options: Any) -> Any:
        options |= {"num_ctx": self._setup.context, "num_thread": self._setup.threads, "num_gpu": 0, **_GREEDY}
        common = {"model": _NAME, "stream": False, "keep_alive": -1, "options": options}
        try:
            return self._server.ask(f"/api/{route}", request | common)
        except Refused as refusal:
            if _RUNNER_DIED.search(str(refusal)):
                raise ServerDown(f"Its runner ended: {self._server.logged_fault() or refusal}.") from None
            raise


def _as_ollama(message: Message) -> Message:
    names = {"reasoning_content": "thinking", "name": "tool_name"}
    return {names.get(key, key): value for key, value in message.items()}


def _known_obstacle(setup: Setup) -> str | None:
    """It has the remedy, which a crash would not tell."""
    of_adapter = adapter_obstacle(setup.model, has_projector=bool(setup.projector)) if setup.adapter else None
    of_projector = projector_obstacle(read_model(setup.projector)) if setup.projector else None
    return obstacle(setup.model) or of_adapter or of_projector


def _place_for_copies(setup: Setup) -> Path:
    """Ollama copies each file. A link would not do, since it sets the times of what it holds."""
    for folder in (setup.model.paths[0].parent, Path(tempfile.gettempdir())):
        if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > 1.1 * setup.size_bytes:
            return folder.absolute()
    raise NotShown(f"Ollama copies the files, and there is no room for {size_text(setup.size_bytes)}. Set TMPDIR.")


def _create(program: Path, server: Server, modelfile: str) -> None:
    (path := server.home / "Modelfile").write_bytes(modelfile.encode())
    try:
        done = subprocess.run(
            [program, "create", _NAME, "--file", path],
            env=own_environment(server.home, server.port),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=server.patience,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise ServerDown(f"ollama create did not end in {server.patience:.0f} s.") from None
    if done.returncode:
        raise ServerDown(f"ollama create fails: {one_line(done.stderr.decode(errors='replace').split('Error:')[-1])}.")


@contextlib.contextmanager
def ollama(runtime: Runtime, setup: Setup) -> Iterator[Ollama]:
    """Raises `ServerDown` if it does not take the files, and `NotShown` if it cannot be tried."""
    program = runtime.program
    if runtime.name.startswith(f"{OLLAMA}.") and (reason := _known_obstacle(setup)):  # any other version is tried
        raise ServerDown(reason)
    settings = ollama_settings(setup.model.metadata)
    try:
        modelfile = modelfile_text(
            settings,
            str(setup.model.paths[0].absolute()),
            projector=str(setup.projector.absolute()) if setup.projector else None,
            adapters=[str(setup.adapter.absolute())] if setup.adapter else [],
        )
    except Error as error:
        raise NotShown(f"{one_line(str(error))}.") from error
    with (
        tempfile.TemporaryDirectory(dir=_place_for_copies(setup), prefix=".ollama-") as home,
        serving(lambda _: [program, "serve"], Path(home), setup.patience) as server,
    ):
        server.wait_for("/api/version")
        _create(program, server, modelfile)
        of_tokenizer = {"embedding": OWN_WORDPIECE} if has_own_wordpiece(setup.model.metadata) else {}
        yield Ollama(server, setup, settings.unmatched | of_tokenizer)
