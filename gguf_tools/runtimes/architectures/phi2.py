"""Phi-1, Phi-1.5 and Phi-2."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_epsilon",),
    applies_scales=True,
    has_uniform_layers=True,
    takes_fused_qkv=True,
)
