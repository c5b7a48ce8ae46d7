"""Show progress on standard error: a bar on a terminal, plain lines elsewhere."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

from .terminal import say, size_text

_SECONDS_BETWEEN_LINES = 5.0


@contextlib.contextmanager
def showing_progress() -> Iterator[Callable[[int, int], None]]:
    in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    if in_ci or not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield _Lines()
        return

    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("Writing"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    )

    def update(done: int, total: int) -> None:
        if not bar.task_ids:  # not before now, because a download draws its own bars
            bar.add_task("", total=total)
            bar.start()
        bar.update(bar.task_ids[0], completed=done)

    try:
        yield update
    finally:
        if bar.task_ids:
            bar.stop()


class _Lines:
    def __init__(self) -> None:
        self.started: float | None = None
        self.last = 0.0

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self.started is None:
            self.started = self.last = now
            say(f"Writing {size_text(total)}", stderr=True)
        elif now - self.last >= _SECONDS_BETWEEN_LINES:
            self.last = now
            speed = done / (now - self.started)
            left = (total - done) / speed
            say(f"{done / total:4.0%}  {size_text(done)}  {size_text(speed)}/s  {left:.0f} s left", stderr=True)
