"""ModernBERT."""

from ..architecture import Architecture, Hyperparameters, SlidingLayers
from ..classifiers import ranking_is_optional


def _adjust_keys(keys: Hyperparameters) -> None:
    ranking_is_optional(keys)
    keys.pop("attention.layer_norm_rms_epsilon", None)  # it has no RMS norm


ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_epsilon",),
    key_defaults={
        "classifier.activation": "gelu",
        "classifier.pooling_type": 1,
        "hidden_activation": "gelu",
        "rope.freq_base_swa": 10000.0,
    },
    sliding_layers=SlidingLayers(3, full_layer_is_first=True),
    adjust_keys=_adjust_keys,
    applies_scales=True,
    is_encoder=True,
)
