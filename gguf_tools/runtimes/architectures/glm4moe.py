"""GLM-4 with experts."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    key_defaults={"expert_gating_func": 2},
    own_keys=("expert_feed_forward_length", "attention.layer_norm_rms_epsilon", "expert_shared_count"),
    applies_scales=True,
    runs_mtp=True,
    takes_fused_qkv=True,
)
