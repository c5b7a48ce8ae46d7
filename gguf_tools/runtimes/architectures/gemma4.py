"""Gemma 4."""

from ..architecture import Architecture, SlidingLayers

ARCHITECTURE = Architecture(
    sliding_layers=SlidingLayers(6),
    key_defaults={"final_logit_softcapping": 30.0, "rope.freq_base_swa": 10000.0},
    own_keys=(
        "attention.sliding_window_pattern",
        "attention.sliding_window",
        "attention.layer_norm_rms_epsilon",
        "embedding_length_per_layer_input",
        "attention.key_length_swa",
        "attention.value_length_swa",
    ),
    applies_scales=True,
    old_builds_apply_scales=True,
    takes_fused_qkv=True,
    gives_layer_inputs=True,
)
