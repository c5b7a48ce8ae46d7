"""EuroBERT."""

from ..architecture import Architecture, Hyperparameters


def _without_classifier(keys: Hyperparameters) -> None:
    keys.pop("classifier.pooling_type", None)  # it loads no head to pool for


ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_rms_epsilon",),
    adjust_keys=_without_classifier,
    applies_scales=True,
    has_uniform_layers=True,
    is_encoder=True,
    takes_fused_qkv=True,
)
