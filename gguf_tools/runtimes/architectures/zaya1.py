"""ZAYA1."""

from ..architecture import Architecture, Hyperparameters


def _adjust_keys(keys: Hyperparameters) -> None:
    keys.pop("feed_forward_length", None)  # unread


ARCHITECTURE = Architecture(
    own_keys=(
        "attention.layer_norm_rms_epsilon",
        "ssm.conv_kernel",
        "router_hidden_size",
        "expert_feed_forward_length",
    ),
    applies_scales=True,
    adjust_keys=_adjust_keys,
    takes_fused_qkv=True,
    gives_layer_inputs=True,
)
