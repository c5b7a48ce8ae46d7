"""MTP layers of the architectures that llama.cpp runs without them."""

from ..builder import Model
from .mtp import note_left_out


def leave_out_mtp(model: Model, pattern: str, declared: int | None) -> None:
    """Drop the tensors whose names begin with a match, and warn if there are any or the config has `declared` some."""
    if (model.root.leave_out(pattern) or declared) and not model.skips_mtp:
        note_left_out(model)
