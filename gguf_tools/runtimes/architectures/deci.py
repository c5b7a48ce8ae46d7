"""Deci."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_rms_epsilon",), may_have_empty_layers=True, layers_of_70b=80
)
