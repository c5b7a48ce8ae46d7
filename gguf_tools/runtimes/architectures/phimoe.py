"""Phi-3.5-MoE."""

from ..architecture import Architecture, Hyperparameters


def _without_window(keys: Hyperparameters) -> None:
    keys.pop("attention.sliding_window", None)  # llama.cpp never reads it


ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_rms_epsilon",),
    applies_scales=True,
    has_uniform_layers=True,
    adjust_keys=_without_window,
)
