"""Show progress on standard error: a bar on a terminal, plain lines elsewhere."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from ..common.sizes import size_text
from ..options import Progress
from .terminal import SCREEN, is_interactive, say

_SECONDS_BETWEEN_LINES = 5.0


def showing_progress() -> AbstractContextManager[Progress]:
    """A callback that shows the bytes written."""
    return _showing("Writing", size_text)


def showing_layers() -> AbstractContextManager[Progress]:
    """A callback that shows the layers run."""
    return _showing("Running", lambda layers: f"{layers:.3g} layers")


@contextlib.contextmanager
def _showing(verb: str, amount: Callable[[float], str]) -> Iterator[Progress]:
    if not is_interactive():
        yield _Lines(verb, amount)
        return

    from rich import progress
    from rich.console import Console

    in_bytes = [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    bar = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn(verb),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        *(in_bytes if amount is size_text else [progress.MofNCompleteColumn()]),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    )

    def draw(done: int, total: int) -> None:
        if not bar.task_ids:  # only while there is work, because downloads and other stages draw their own bars
            with SCREEN.lock:
                SCREEN.show_status("")
                SCREEN.has_bar = True
            bar.add_task("", total=total)
            bar.start()
        bar.update(bar.task_ids[0], completed=done)
        if done == total:
            bar.stop()
            bar.remove_task(bar.task_ids[0])
            SCREEN.has_bar = False

    def update(done: int, total: int) -> None:
        with contextlib.suppress(OSError):  # the terminal has gone, and the work goes on
            draw(done, total)

    try:
        yield update
    finally:
        if bar.task_ids:
            with contextlib.suppress(OSError):
                bar.stop()
            SCREEN.has_bar = False


class _Lines:
    """Progress for a log: a line at the start, and one every few seconds."""

    def __init__(self, verb: str, amount: Callable[[float], str]) -> None:
        self.verb, self.amount = verb, amount
        self.started: float | None = None
        self.done_at_start = 0
        self.last_line = 0.0

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self.started is None:
            self.started, self.done_at_start, self.last_line = now, done, now
            say(f"{self.verb} {self.amount(total)}", stderr=True)
        elif now - self.last_line >= _SECONDS_BETWEEN_LINES and done > self.done_at_start:
            self.last_line = now
            speed = (done - self.done_at_start) / (now - self.started)
            left = (total - done) / speed
            say(f"{done / total:4.0%}  {self.amount(done)}  {self.amount(speed)}/s  {left:.0f} s left", stderr=True)
        if done == total:
            self.started = None
