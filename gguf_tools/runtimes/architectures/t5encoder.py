"""The encoder of a T5. llama.cpp looks for scales only under `blk.`, so those of these layers are folded in."""

from ..architecture import Architecture, Hyperparameters


def _only_rms_norms(keys: Hyperparameters) -> None:
    keys.pop("attention.layer_norm_epsilon", None)


ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_rms_epsilon", "attention.relative_buckets_count"),
    adjust_keys=_only_rms_norms,
    is_encoder=True,
)
