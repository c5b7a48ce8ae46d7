"""One child process that makes many calls, each within the limits of `limits.py`."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from gguf_tools.common.sizes import size_text

from . import RuntimeFailure
from .limits import MEMORY_BYTES, SECONDS, limited

T = TypeVar("T")

_SECONDS_FOR_EACH_CALL = 0.1  # what it earns, so that many calls just under the limit are refused too
_SECONDS_OF_SILENCE = 120  # for systems with no limits


class LimitedChild:
    """The process starts with the first call, makes the call `prepare` free of limits, and ends with this object."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        self._prepare = prepare
        self._process: subprocess.Popen[bytes] | None = None
        self._failure: str | None = None

    def call(self, call: Callable[[], T]) -> T:
        """Pass a `partial` of a plain function. Raises `RuntimeFailure` if it, or any before it, ended the process."""
        if self._failure:
            raise RuntimeFailure(self._failure)
        requests = [call] if self._process else [self._prepare, call]
        process = self._process = self._process or self._started()
        assert process.stdin and process.stdout
        watch = threading.Timer(_SECONDS_OF_SILENCE, process.kill)
        watch.start()
        try:
            process.stdin.write(b"".join(map(pickle.dumps, requests)))
            process.stdin.flush()
            result: T
            result, self._failure = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            code = process.wait()
            is_slow = watch.finished.is_set() or -code == getattr(signal, "SIGPROF", None)
            self._failure = f"it passed the limit of {SECONDS} s" if is_slow else f"its process ended with code {code}"
        finally:
            watch.cancel()
        if self._failure:
            raise RuntimeFailure(self._failure)
        return result

    def _started(self) -> "subprocess.Popen[bytes]":
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        weakref.finalize(self, _end, process)
        return process


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not be taken for an answer
    prepare, seconds = pickle.load(sys.stdin.buffer), float(SECONDS)
    answer: tuple[Any, str | None]
    try:
        prepare()
        while True:
            call, began = pickle.load(sys.stdin.buffer), time.process_time()
            with limited(seconds):
                answer = call(), None
            seconds = min(max(seconds - (time.process_time() - began), 0) + _SECONDS_FOR_EACH_CALL, SECONDS)
            pickle.dump(answer, answers)
            answers.flush()
    except MemoryError:
        answer = None, f"it passed the limit of {size_text(MEMORY_BYTES)} of memory"
    except Exception as error:
        answer = None, f"it failed with {type(error).__name__}: {error!s:.300}"
    with answers:
        pickle.dump(answer, answers)


if __name__ == "__main__":
    _serve()
