"""Nemotron-4 and Minitron."""

from ..architecture import Architecture, Hyperparameters


def _without_rms_epsilon(keys: Hyperparameters) -> None:
    keys.pop("attention.layer_norm_rms_epsilon", None)  # it has no RMS norm


ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_epsilon",),
    adjust_keys=_without_rms_epsilon,
    applies_scales=True,
    has_uniform_layers=True,
    takes_fused_qkv=True,
)
