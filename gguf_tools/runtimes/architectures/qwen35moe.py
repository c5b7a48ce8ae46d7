"""Qwen3.5 with experts."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    key_defaults={"full_attention_interval": 4},
    own_keys=(
        "attention.layer_norm_rms_epsilon",
        "rope.dimension_sections",
        "ssm.conv_kernel",
        "ssm.inner_size",
        "ssm.state_size",
        "ssm.time_step_rank",
        "ssm.group_count",
    ),
    applies_scales=True,
    old_builds_apply_scales=True,
    takes_hadamard=True,
    runs_mtp=True,
    takes_fused_qkv=True,
    takes_fused_experts=True,
    gives_layer_inputs=True,
)
