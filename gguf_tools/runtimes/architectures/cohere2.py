"""Cohere's Command R7B and Command A."""

from ..architecture import Architecture, SlidingLayers

ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_epsilon", "attention.sliding_window", "logit_scale"),
    applies_scales=True,
    has_uniform_layers=True,
    sliding_layers=SlidingLayers(4),
    takes_fused_qkv=True,
)
