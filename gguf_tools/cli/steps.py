"""Show which step is running, and for how long, whenever nothing else shows progress."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..common.steps import STEPS
from .terminal import SCREEN, is_interactive, say

_SECONDS_OF_SILENCE = 1.5
_SECONDS_BETWEEN_LINES = 15.0  # in a log, while one step goes on
_SECONDS_BETWEEN_LOOKS = 0.25


@dataclass
class _Step:
    text: str
    has_own_bar: bool = False
    started: float = field(default_factory=time.monotonic)


class _Watch(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._step = _Step("Starting")
        self._started = time.monotonic()
        self.is_over = threading.Event()

    def emit(self, record: logging.LogRecord) -> None:
        self._step = _Step(record.getMessage(), getattr(record, "has_own_bar", False))
        if self._step.has_own_bar:
            SCREEN.show_status("")

    def run(self) -> None:
        while not self.is_over.wait(_SECONDS_BETWEEN_LOOKS):
            step, now = self._step, time.monotonic()
            silence = now - max(SCREEN.last_line, self._started)
            text = f"{step.text} ({now - step.started:.0f} s)"
            if is_interactive():
                if silence >= _SECONDS_OF_SILENCE and not step.has_own_bar:
                    SCREEN.show_status(text)
            elif SCREEN.last_line < step.started:
                if silence >= _SECONDS_OF_SILENCE:
                    say(step.text, stderr=True)
            elif silence >= _SECONDS_BETWEEN_LINES:
                say(text, stderr=True)


@contextlib.contextmanager
def showing_steps() -> Iterator[None]:
    """On a terminal it is one line that is drawn over, and gone at the end. A log gets plain lines."""
    watch = _Watch()
    thread = threading.Thread(target=watch.run, daemon=True)
    STEPS.addHandler(watch)
    STEPS.setLevel(logging.INFO)
    thread.start()
    try:
        yield
    finally:
        watch.is_over.set()
        thread.join()
        STEPS.removeHandler(watch)
        STEPS.setLevel(logging.NOTSET)
        SCREEN.show_status("")
