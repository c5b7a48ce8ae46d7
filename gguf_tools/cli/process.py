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
from ..common.system_errors import cause_and_remedy
from .terminal import open_closed_streams, say

FAILED = 1
CHECK_FAILED = 3
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000  # imports and vocabularies make many objects, and no garbage
_LIBRARY_SETTINGS = {
    "OPENBLAS_THREAD_TIMEOUT": "4",  # or numpy's idle threads would spin for a tenth of a second, again and again
    "GOMP_SPINCOUNT": "10000",  # torch's would spin for milliseconds, while our kernels wait for their cores
    "THP_MEM_ALLOC_ENABLE": "1",  # torch's large tensors take huge pages, and so far fewer page faults
    "PYDANTIC_DISABLE_PLUGINS": "__all__",  # or it would read the metadata of every installed package
}


class _Terminated(KeyboardInterrupt):
    """Its argument is the number of the signal."""


def _terminate(number: int, _frame: FrameType | None) -> None:
    for each in _STOP_SIGNALS:  # a closing terminal sends two, and the second must not cut the cleanup short
        signal.signal(each, signal.SIG_IGN)
    raise _Terminated(number)


def _notes(error: BaseException) -> str:
    """What was added to an exception on its way up, such as where the work so far is kept."""
    return " ".join(getattr(error, "__notes__", ()))


def warn(warnings: Iterable[str]) -> None:
    """Log each warning once."""
    from .log import log

    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)


@contextlib.contextmanager
def exit_on_failure(verbose: bool) -> Iterator[None]:
    """Show the log while the block runs. A failure or a signal ends the process with one line, not a traceback."""
    from .log import log, show_log  # only now, since `--help` needs no logging
    from .steps import showing_steps

    open_closed_streams()
    show_log(verbose)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for name, value in _LIBRARY_SETTINGS.items():
        os.environ.setdefault(name, value)
    # A signal that is ignored, as under nohup, stays so.
    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, _terminate) for number in heeded}
    try:
        with showing_steps():
            yield
    except KeyboardInterrupt as stop:
        say(f"Interrupted. {_notes(stop) or 'No file was left half written.'}", stderr=True)
        # At once: a normal exit would wait for threads that are compiling, flushing or downloading.
        os._exit(128 + (stop.args[0] if isinstance(stop, _Terminated) else signal.SIGINT))
    except (BrokenPipeError, click.UsageError):
        raise  # click reports wrong usage, and ends quietly when a reader such as `head` has left
    except Exception as error:
        log.info("It failed here:", exc_info=True)
        if isinstance(error, Error):
            log.error("%s", error)
        elif isinstance(error, OSError) and error.errno:
            log.error("%s%s", f"{error.filename}: " if error.filename else "", cause_and_remedy(error))
        else:
            log.error("unexpected %r. Please report it, with the output of --verbose.", error)
        if notes := _notes(error):
            say(notes, stderr=True)
        sys.exit(FAILED)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        gc.freeze()  # or Python would spend a fifth of a second on the objects of numba or torch as it exits
