"""Granite with experts."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    key_defaults={"rope.scaling.finetuned": True},
    own_keys=("attention.layer_norm_rms_epsilon", "logit_scale"),
    applies_scales=True,
)
