"""OLMo."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_epsilon",),
    applies_scales=True,
    has_uniform_layers=True,
    layers_of_70b=80,
    takes_fused_qkv=True,
)
