"""Bound the time and memory of code that came with a model. Only a child process may do this, since it can be ended."""

import contextlib
import mmap
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

SECONDS = 5  # of the CPU, so that a busy machine refuses nothing; real chat templates take milliseconds
MEMORY_BYTES = 512 << 20


def longest_prompt(conversation: object) -> int:
    """The most characters that a template may make of a conversation. Real ones add a few thousand."""
    return (1 << 18) + 8 * len(repr(conversation))


@contextlib.contextmanager
def limited(seconds: float = SECONDS) -> Iterator[None]:
    """After so many seconds in the block the system ends this process. Too much memory raises MemoryError.

    Windows has neither limit, so callers also need a timeout. Only Linux has that on memory.
    """
    if sys.platform == "win32":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(OSError):
        most = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most if soft == resource.RLIM_INFINITY else min(most, soft), hard))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # a handler would have to wait for the end of `9 ** 9 ** 9`
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
