"""Granite with experts."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(own_keys=("attention.layer_norm_rms_epsilon", "logit_scale"), applies_scales=True)
