"""A runtime's server as a child process: on loopback, with a home of its own, and always stopped again."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf_tools.runtimes.installed import LOOPBACK, own_environment

_SECONDS_TO_STOP = 5
_LOG_TAIL = 1 << 16  # bytes
_FAULT = re.compile(r"error[: ]|assert|abort|panic|exception|what\(\)|failed to|SIG[A-Z]{3}|unknown", re.IGNORECASE)
_TIME_AND_LEVEL = re.compile(r"^[\d.]+ [A-Z] ")


class ServerDown(Exception):
    """The server does not run the file: it refused it, crashed or hangs. The message is a sentence."""


class Refused(Exception):
    """The server answered a request with an error, which is the message."""


@dataclass(frozen=True)
class Server:
    """A running server. `patience` is how many seconds it may take to start, and for each answer."""

    process: "subprocess.Popen[bytes]"
    port: int
    home: Path
    patience: float

    def ask(self, route: str, request: Mapping[str, Any] | None = None) -> Any:
        """The JSON that it answers. Raises `Refused` or `ServerDown`."""
        try:
            status, body = self._exchange(route, request)
        except TimeoutError:
            raise self._down(f"gave no answer in {self.patience:.0f} s") from None
        except (OSError, http.client.HTTPException):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_SECONDS_TO_STOP)
            raise self._down("hung up") from None
        try:
            answer = json.loads(body.decode(errors="replace"))
        except ValueError:
            raise Refused(f"HTTP {status}, with no JSON") from None
        if status != http.HTTPStatus.OK:
            error = answer.get("error", answer) if isinstance(answer, dict) else answer
            raise Refused(one_line(str(error.get("message", error) if isinstance(error, dict) else error)))
        return answer

    def wait_for(self, route: str) -> None:
        """Wait until the route answers. Raises `ServerDown`."""
        deadline = time.monotonic() + self.patience
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if self._exchange(route, None)[0] == http.HTTPStatus.OK:
                    return
            time.sleep(0.02)
        raise self._down(f"did not start in {self.patience:.0f} s")

    def logged_fault(self) -> str:
        """The first line near the end of the log that tells of a fault, if any does."""
        lines = _log_in(self.home).read_bytes()[-_LOG_TAIL:].decode(errors="replace").splitlines()
        faults = (line for line in lines if _FAULT.search(line) and not _is_routine(line))
        return one_line(_TIME_AND_LEVEL.sub("", next(faults, "")))

    def _exchange(self, route: str, request: Mapping[str, Any] | None) -> tuple[int, bytes]:
        """http.client knows no proxy and follows no redirect."""
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=self.patience)) as connection:
            body = None if request is None else json.dumps(request)
            connection.request("POST" if body else "GET", route, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def _down(self, if_alive: str) -> ServerDown:
        code, cause = self.process.poll(), self.logged_fault()
        ending = if_alive if code is None else f"crashed with signal {-code}" if code < 0 else f"ended with code {code}"
        return ServerDown(f"The server {ending}{cause and ': '}{cause}.")


def one_line(text: str) -> str:
    """A runtime's words as a clause. They may go on a model card, so paths lose their folders."""
    text = re.sub(r"(?<![\w<|/])(?:[A-Z]:)?[/\\](?:[^\s'\"/\\][^'\"/\\:\n]*[/\\])+", "", text)
    return " ".join(text.split())[:300].rstrip(".")


def _is_routine(line: str) -> bool:
    """Both runtimes print a file's keys and their own settings, and warn of much that does no harm."""
    return bool(re.search(r"level=(INFO|WARN|DEBUG)|^[\d.]+ [IWD] |- kv +\d+:|^print_info|^load: |^\[GIN\]", line))


def _log_in(home: Path) -> Path:
    return home / "server.log"


@contextlib.contextmanager
def serving(command: Callable[[int], Sequence[str | Path]], home: Path, patience: float) -> Iterator[Server]:
    """Start the `command` for a free port. When the block ends, so do that process and all that it has started."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    with _log_in(home).open("wb") as log:
        process = subprocess.Popen(
            command(port),
            cwd=home,
            env=own_environment(home, port),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield Server(process, port, home, patience)
    finally:
        _stop(process)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """It has nothing to save. Ollama runs each model in a further process, which is in its group."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False)
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the latter if all have ended
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
