"""Deci."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_rms_epsilon",),
    applies_scales=True,
    old_builds_apply_scales=True,
    # The output's scale is applied after attention, but not where that matrix stands in for attention.
    ignores_scales_of=("attn_output.weight", "ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"),
    may_have_empty_layers=True,
    layers_of_70b=80,
    takes_fused_qkv=True,
)
