"""A real Ollama server with a home of its own, and a model that gives one fixed reply."""

import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request

import numpy as np
from gguf import TokenType

from gguf_tools.container.values import Kind, array, natural, scalar
from gguf_tools.ollama import modelfile_text
from tests.support import ggufs
from tests.support.commands import OLLAMA

BOS, EOS = "<s>", "</s>"
_WIDTH = 32


class OllamaRefuses(Exception):
    pass


class OllamaServer:
    def __init__(self, home, address):
        self.home, self._address, self._numbers = home, address, itertools.count()
        own = {"OLLAMA_HOST": address, "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1", "HOME": str(home)}
        self.environment = os.environ | own

    def ask(self, route, request=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(
                f"http://{self._address}/api/{route}", request and json.dumps(request).encode(), 300
            ) as it:
                return json.load(it)
        except urllib.error.HTTPError as error:
            raise OllamaRefuses(error.read().decode()) from None

    def create(self, modelfile):
        """The name of a new model, from the path of its Modelfile."""
        name = f"model{next(self._numbers)}"
        command = [OLLAMA / "ollama", "create", name, "-f", modelfile]
        done = subprocess.run(command, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return name

    def create_from(self, settings, model):
        (path := self.home / "Modelfile").write_text(modelfile_text(settings, str(model)), "utf-8")
        return self.create(path)

    def chat(self, name, messages, options=None, **request):
        options = {"num_thread": 1, "num_ctx": 16384, "temperature": 0, "num_predict": 40} | (options or {})
        return self.ask("chat", {"model": name, "messages": messages, "stream": False, "options": options} | request)

    def prompt(self, name, messages, **request):
        answer = self.chat(name, messages, **{"truncate": False, "_debug_render_only": True} | request)
        return answer["_debug_info"]["rendered_template"]


@contextlib.contextmanager
def serving(home):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        server = OllamaServer(home, f"127.0.0.1:{probe.getsockname()[1]}")
    with (
        (home / "log").open("w") as log,
        subprocess.Popen([OLLAMA / "ollama", "serve"], env=server.environment, stdout=log, stderr=log) as process,
    ):
        try:
            while not _answers(server):
                assert process.poll() is None, (home / "log").read_text()
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()


def _answers(server):
    with contextlib.suppress(OSError):
        return server.ask("version")


def metadata_with(template, **keys):
    """The keys of a file with this chat template, in whose vocabulary each tag of the template is a control token."""
    tokens = list(dict.fromkeys([BOS, EOS, *re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", template)]))
    stated = {
        "general.architecture": "llama",
        "tokenizer.chat_template": template,
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
    }
    return {key: scalar(Kind.INT32, it) if it == -1 else natural(it) for key, it in (stated | keys).items()} | {
        "tokenizer.ggml.tokens": array(Kind.STRING, tokens),
        "tokenizer.ggml.token_type": array(Kind.INT32, [TokenType.CONTROL] * len(tokens)),
    }


def scripted_model(path, reply):
    """A Llama that answers any prompt with these tokens, then EOS. Its layer adds nothing, so each picks the next."""
    assert len(set(reply)) == len(reply) < _WIDTH and all(len(it) > 2 for it in reply), "no prompt may hold them"
    tokens = ["<unk>", BOS, EOS, *(f"<0x{byte:02X}>" for byte in range(256)), *reply]
    kinds = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * len(reply)]
    first = len(tokens) - len(reply)
    states = np.maximum(np.arange(len(tokens)) - first + 1, 0)
    output = np.zeros((len(tokens), _WIDTH), np.float32)
    output[[*range(first, len(tokens)), tokens.index(EOS)], np.arange(len(reply) + 1)] = 10
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    tensors = {"token_embd": np.eye(_WIDTH, dtype=np.float32)[states], "output": output}
    tensors |= {f"blk.0.{name}": np.zeros((_WIDTH, _WIDTH), np.float32) for name in matrices}
    tensors |= {name: np.ones(_WIDTH, np.float32) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    sizes = {"block_count": 1, "context_length": 16384, "embedding_length": _WIDTH, "feed_forward_length": _WIDTH}
    sizes |= {"attention.head_count": 1, "attention.layer_norm_rms_epsilon": 1e-5}
    vocabulary = {
        "model": "llama",
        "tokens": tokens,
        "scores": [0.0] * len(tokens),
        "token_type": list(map(int, kinds)),
    }
    keys = {f"llama.{key}": it for key, it in sizes.items()} | {
        f"tokenizer.ggml.{key}": it for key, it in vocabulary.items()
    }
    return ggufs.write(path, {f"{name}.weight": it for name, it in tensors.items()}, keys=keys)
