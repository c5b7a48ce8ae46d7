"""DBRX. Its down projections are stored transposed and never stay packed, so no test shows that scales apply."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(own_keys=("attention.layer_norm_epsilon", "attention.clamp_kqv"), has_uniform_layers=True)
