"""GPT-NeoX and Pythia."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_epsilon", "use_parallel_residual"), applies_scales=True, has_uniform_layers=True
)
