"""MiniCPM3."""

from ..architecture import Architecture
from ..latent import LATENT_KEYS

ARCHITECTURE = Architecture(own_keys=LATENT_KEYS, applies_scales=True, has_uniform_layers=True)
