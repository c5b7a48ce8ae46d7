"""The log of the steps that can take long. A command shows each one that has run for a while in silence."""

import logging

STEPS = logging.getLogger("gguf_tools.steps")


def log_step(message: str, *arguments: object, has_own_bar: bool = False) -> None:
    """Say what is being done from now on. `has_own_bar` is for a library that draws its progress on a terminal."""
    STEPS.info(message, *arguments, extra={"has_own_bar": has_own_bar})
