"""Falcon-H1."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=(
        "attention.layer_norm_rms_epsilon",
        "ssm.conv_kernel",
        "ssm.inner_size",
        "ssm.state_size",
        "ssm.time_step_rank",
        "ssm.group_count",
    ),
    applies_scales=True,
    old_builds_apply_scales=True,
    ignores_scales_of=("ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"),
    has_uniform_layers=True,
    takes_fused_qkv=True,
)
