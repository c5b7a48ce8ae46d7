"""StarCoder2."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(own_keys=("attention.layer_norm_epsilon",), applies_scales=True, takes_fused_qkv=True)
