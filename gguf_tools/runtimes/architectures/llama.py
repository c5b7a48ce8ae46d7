"""Llama, Mistral and Mixtral."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_rms_epsilon",),
    applies_scales=True,
    takes_hadamard=True,
    old_builds_apply_scales=True,
    has_uniform_layers=True,
    layers_of_70b=80,
    takes_fused_qkv=True,
    gives_layer_inputs=True,
)
