"""EXAONE with experts."""

from ..architecture import Architecture, SlidingLayers

ARCHITECTURE = Architecture(
    sliding_layers=SlidingLayers(4),
    own_keys=(
        "attention.layer_norm_rms_epsilon",
        "attention.sliding_window",
        "expert_feed_forward_length",
        "expert_gating_func",
    ),
    applies_scales=True,
    takes_fused_qkv=True,
)
