"""Kimi Linear."""

from ..architecture import Architecture, Hyperparameters


def _adjust_keys(keys: Hyperparameters) -> None:
    for unread in ("rope.freq_base", "attention.value_length", "expert_weights_norm"):
        keys.pop(unread, None)


ARCHITECTURE = Architecture(
    own_keys=(
        "attention.layer_norm_rms_epsilon",
        "attention.key_length_mla",
        "attention.value_length_mla",
        "attention.kv_lora_rank",
        "ssm.conv_kernel",
        "kda.head_dim",
        "expert_feed_forward_length",
        "expert_shared_count",
        "expert_gating_func",
    ),
    applies_scales=True,
    ignores_scales_of=(
        "attn_q.weight",
        "attn_k.weight",
        "attn_v.weight",
        "attn_qkv.weight",
        "attn_output.weight",
        "ssm_beta.weight",
        "output.weight",
    ),
    own_matmuls=(
        "ssm_f_a.weight",
        "ssm_f_b.weight",
        "ssm_g_a.weight",
        "ssm_g_b.weight",
    ),
    adjust_keys=_adjust_keys,
    takes_fused_qkv=True,
)
