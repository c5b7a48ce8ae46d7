"""Qwen4-Exp."""

from ..architecture import Architecture, Hyperparameters


def _adjust_keys(keys: Hyperparameters) -> None:
    keys.pop("feed_forward_length", None)  # unread


ARCHITECTURE = Architecture(
    own_keys=(
        "attention.layer_norm_rms_epsilon",
        "rope.dimension_sections",
        "ssm.conv_kernel",
        "ssm.inner_size",
        "ssm.state_size",
        "ssm.time_step_rank",
        "ssm.group_count",
        "hyper_connection.count",
        "hyper_connection.low_rank",
        "attention.indexer.head_count",
        "attention.indexer.key_length",
        "attention.indexer.top_k",
    ),
    applies_scales=True,
    also_scales=("per_layer_token_embd.weight",),
    key_defaults={"full_attention_interval": 4},
    own_matmuls=(
        "hc_attn_down.weight",
        "hc_attn_up.weight",
        "hc_attn_down_inject.weight",
        "hc_ffn_down.weight",
        "hc_ffn_up.weight",
        "hc_ffn_down_inject.weight",
        "output_hc_down.weight",
        "output_hc_up.weight",
        "hc_attn_inject.weight",
        "hc_ffn_inject.weight",
        "nextn.hc_head_down.weight",
        "nextn.hc_head_up.weight",
        "ple_conv1d.weight",
        "ple_key.weight",
        "ple_value.weight",
    ),
    adjust_keys=_adjust_keys,
    runs_mtp=True,
    takes_fused_experts=True,
    gives_layer_inputs=True,
)
