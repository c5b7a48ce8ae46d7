"""Jais 2."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_epsilon",),
    applies_scales=True,
    has_uniform_layers=True,
    layers_of_70b=68,
    takes_fused_qkv=True,
)
