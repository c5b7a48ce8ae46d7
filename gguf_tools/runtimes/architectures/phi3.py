"""Phi-3."""

from ..architecture import Architecture, Hyperparameters


def _without_window(keys: Hyperparameters) -> None:
    keys.pop("attention.sliding_window", None)  # llama.cpp reads it, and then turns it off


ARCHITECTURE = Architecture(
    adjust_keys=_without_window,
    own_keys=("attention.layer_norm_rms_epsilon",),
    applies_scales=True,
    has_uniform_layers=True,
)
