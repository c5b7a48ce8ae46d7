"""Mamba and FalconMamba."""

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
    key_defaults={"ssm.dt_b_c_rms": False},
    has_uniform_layers=True,
)
