"""Gemma 4."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=(
        "attention.sliding_window_pattern",
        "attention.sliding_window",
        "attention.layer_norm_rms_epsilon",
        "embedding_length_per_layer_input",
        "attention.key_length_swa",
        "attention.value_length_swa",
    ),
    applies_scales=True,
)
