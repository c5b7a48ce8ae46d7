"""StableLM."""

from ..architecture import Architecture, Hyperparameters


def _without_residual_key(keys: Hyperparameters) -> None:
    keys.pop("use_parallel_residual", None)  # llama.cpp goes by whether a layer has `ffn_norm`


ARCHITECTURE = Architecture(
    own_keys=("attention.layer_norm_epsilon",),
    applies_scales=True,
    has_uniform_layers=True,
    adjust_keys=_without_residual_key,
    takes_fused_qkv=True,
)
