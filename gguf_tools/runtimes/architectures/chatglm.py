"""ChatGLM 2 and 3, and the first GLM-4."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_rms_epsilon",),
    applies_scales=True,
    has_uniform_layers=True,
    takes_fused_qkv=True,
)
