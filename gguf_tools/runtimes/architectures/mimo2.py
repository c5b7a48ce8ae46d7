"""MiMo-V2."""

from ..architecture import Architecture, Hyperparameters


def _adjust_keys(keys: Hyperparameters) -> None:
    for unread in ("expert_gating_func", "expert_weights_norm", "expert_weights_scale"):
        keys.pop(unread, None)


ARCHITECTURE = Architecture(
    own_keys=(
        "attention.layer_norm_rms_epsilon",
        "expert_feed_forward_length",
        "attention.sliding_window",
        "attention.sliding_window_pattern",
    ),
    applies_scales=True,
    key_defaults={"attention.value_scale": 1.0},
    adjust_keys=_adjust_keys,
    runs_mtp=True,
    takes_fused_qkv=True,
    gives_layer_inputs=True,
)
