"""Apertus."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_rms_epsilon",),
    keys_without_prefix=("xielu.alpha_n", "xielu.alpha_p", "xielu.beta", "xielu.eps"),
    applies_scales=True,
    has_uniform_layers=True,
    takes_fused_qkv=True,
)
