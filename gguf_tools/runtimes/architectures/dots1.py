"""dots.llm1."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_rms_epsilon", "expert_feed_forward_length", "expert_shared_count"),
    applies_scales=True,
    takes_fused_qkv=True,
)
