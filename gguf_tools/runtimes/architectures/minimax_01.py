"""MiniMax-Text-01 and M1."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=(
        "attention.layer_norm_rms_epsilon",
        "residual_scale",
    ),
    applies_scales=True,
    ignores_scales_of=("attn_gate.weight",),
    key_defaults={"full_attention_interval": 8},
    takes_fused_qkv=True,
    gives_layer_inputs=True,
)
