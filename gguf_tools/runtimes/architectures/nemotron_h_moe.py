"""Nemotron-H with experts."""

from ..architecture import Architecture, one_epsilon

ARCHITECTURE = Architecture(
    own_keys=(
        "ssm.conv_kernel",
        "ssm.inner_size",
        "ssm.state_size",
        "ssm.time_step_rank",
        "ssm.group_count",
        "attention.layer_norm_epsilon",
    ),
    applies_scales=True,
    old_builds_apply_scales=True,
    has_no_rope=True,
    adjust_keys=one_epsilon,
    key_defaults={"expert_gating_func": 2},
    runs_mtp=True,
    takes_fused_qkv=True,
    gives_layer_inputs=True,
)
