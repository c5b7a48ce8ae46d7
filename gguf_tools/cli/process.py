"""Run the work of a command, and end the process with the right message and exit code."""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from types import FrameType

import click

from ..common.errors import Error
from .terminal import say

FAILED = 1
CHECK_FAILED = 3


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(_number: int, _frame: FrameType | None) -> None:
    raise _Terminated


def warn(warnings: Iterable[str]) -> None:
    """Log each warning once."""
    from .log import log

    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)


@contextlib.contextmanager
def exit_on_failure(verbose: bool) -> Iterator[None]:
    """Show the log while the block runs. A failure or a signal ends the process with one line, not a traceback."""
    from .log import log, show_log  # only now, since `--help` needs no logging

    show_log(verbose)
    gc.set_threshold(100_000)  # imports and vocabularies make many objects, and no garbage
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    except KeyboardInterrupt as stop:
        say("Interrupted. No file was left half written.", stderr=True)
        # At once: a normal exit would wait for threads that are compiling, flushing or downloading.
        os._exit(128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT))
    except (BrokenPipeError, click.UsageError):
        raise  # click reports wrong usage, and ends quietly when a reader such as `head` has left
    except Exception as error:
        log.info("It failed here:", exc_info=True)
        if isinstance(error, Error):
            log.error("%s", error)
        else:
            log.error("unexpected %r. Please report it, with the output of --verbose.", error)
        sys.exit(FAILED)
    finally:
        signal.signal(signal.SIGTERM, previous)
        gc.freeze()  # or Python would spend a fifth of a second on numba's objects as it exits
