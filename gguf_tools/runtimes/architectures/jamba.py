"""Jamba."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=(
        "attention.layer_norm_rms_epsilon",
        "ssm.conv_kernel",
        "ssm.inner_size",
        "ssm.state_size",
        "ssm.time_step_rank",
    ),
    applies_scales=True,
    old_builds_apply_scales=True,
    ignores_scales_of=(
        "ffn_gate.weight",
        "ffn_up.weight",
        "ffn_down.weight",
        "ffn_gate_exps.weight",
        "ffn_up_exps.weight",
        "ffn_down_exps.weight",
    ),
    has_no_rope=True,
    takes_fused_qkv=True,
)
