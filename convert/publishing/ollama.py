"""Write a Modelfile, and try it in an Ollama server of our own."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf_tools.common.errors import Error

from .manifest import About, Role

_SECONDS_TO_START = 60
_SECONDS_TO_ANSWER = 3600  # a large model loads slowly
_INSTRUCTIONS = {"mmproj": "FROM", "lora": "ADAPTER"}


def modelfile(about: About, model: str, side_files: Mapping[Role, str]) -> str:
    """The files' names are relative to it."""
    lines = [f"FROM ./{model}", *(f"{_INSTRUCTIONS[role]} ./{name}" for role, name in side_files.items())]
    if about.ollama_template:
        lines.append(f'TEMPLATE """{about.ollama_template}"""')
        # A Modelfile has no escapes. Ollama also stops at the tokens that the file marks as ends.
        lines += [f'PARAMETER stop "{it}"' for it in about.stop_tokens if it.isprintable() and '"' not in it]
    return "\n".join(lines) + "\n"


@dataclass(frozen=True)
class Server:
    """A running server, on the loopback interface."""

    program: Path
    environment: Mapping[str, str]

    def ask(self, route: str, request: Mapping[str, Any] | None = None) -> Any:
        """Raises `OSError` if it does not answer, or answers with an error."""
        body = None if request is None else json.dumps(request).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.environment['OLLAMA_HOST']}/api/{route}", body, _SECONDS_TO_ANSWER) as answer:
            return json.load(answer)

    def create(self, name: str, path: Path) -> bool:
        """Whether it takes a Modelfile."""
        command = [str(self.program), "create", name, "-f", str(path)]
        done = subprocess.run(command, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        return done.returncode == 0

    def runs(self, about: About, threads: int, model: Path, side_files: Mapping[Role, Path]) -> bool:
        """Whether it loads these files of one folder, and computes a token or an embedding."""
        text = modelfile(about, f"../{model.name}", {role: f"../{path.name}" for role, path in side_files.items()})
        with tempfile.TemporaryDirectory(dir=model.parent, prefix=".") as folder:
            (path := Path(folder, "Modelfile")).write_text(text, "utf-8")
            if not self.create("trial", path):
                return False
        briefly = {"num_predict": 1, "temperature": 0, "num_ctx": 512, "num_thread": threads}
        request = {"model": "trial", "stream": False, "keep_alive": 0, "options": briefly}
        try:
            if about.use == "embedding":
                return bool(self.ask("embed", request | {"input": "Hello"})["embeddings"])
            return bool(self.ask("generate", request | {"prompt": "Hello"})["done"])
        except OSError:
            return False
        finally:  # it keeps a copy of each file
            subprocess.run([self.program, "rm", "trial"], env=self.environment, capture_output=True, check=False)


@contextlib.contextmanager
def serving(program: Path, near: Path) -> Iterator[Server]:
    """A server with a home of its own in the folder `near`, so the user's models are left alone.

    Raises `Error` if it does not start.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory(dir=near, prefix=".") as home:
        home = str(Path(home).resolve())
        own = {"OLLAMA_HOST": address, "OLLAMA_MODELS": home, "OLLAMA_NO_CLOUD": "1", "HOME": home, "USERPROFILE": home}
        server, quiet = Server(program, os.environ | own), subprocess.DEVNULL
        command = [str(program), "serve"]
        with subprocess.Popen(command, env=server.environment, stdin=quiet, stdout=quiet, stderr=quiet) as process:
            try:
                _wait_for(server, process)
                yield server
            finally:
                process.terminate()


def _wait_for(server: Server, process: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            server.ask("version")
            return
        time.sleep(0.05)
    raise Error(f"{server.program} does not start a server")
