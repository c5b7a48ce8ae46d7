"""Show the log of both packages on standard error."""

import logging

from .terminal import say

_PREFIXES = {logging.WARNING: "warning: ", logging.ERROR: "error: "}
# What the commands themselves log. The library logs its steps, and the warnings that cannot wait for its report.
log = logging.getLogger(__name__)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(_PREFIXES.get(record.levelno, "") + self.format(record), stderr=True)


_HANDLER = _Terminal()


def show_log(verbose: bool) -> None:
    """Show warnings and errors from now on, and with `verbose` each step too."""
    _HANDLER.setLevel(logging.INFO if verbose else logging.WARNING)  # the log of steps is always on, for `steps.py`
    for package in ("gguf_tools", "hf2gguf"):
        logger = logging.getLogger(package)
        logger.addHandler(_HANDLER)
        logger.setLevel(logging.INFO if verbose else logging.WARNING)
        logger.propagate = False  # or a library that sets up the root logger would show each line twice
