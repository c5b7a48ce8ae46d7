"""Chameleon."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_rms_epsilon",),
    key_defaults={"swin_norm": False},
    applies_scales=True,
    has_uniform_layers=True,
    takes_fused_qkv=True,
)
