"""DFlash, a draft model."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(own_keys=("attention.layer_norm_rms_epsilon", "target_layers"), own_matmuls=("fc.weight",))
