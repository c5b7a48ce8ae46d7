"""gpt-oss."""

from ..architecture import Architecture, SlidingLayers

ARCHITECTURE = Architecture(
    sliding_layers=SlidingLayers(2),
    own_keys=("attention.layer_norm_rms_epsilon", "expert_feed_forward_length", "attention.sliding_window"),
    applies_scales=True,
    takes_fused_qkv=True,
    gives_layer_inputs=True,
)
