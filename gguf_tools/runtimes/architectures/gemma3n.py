"""Gemma 3n."""

from ..architecture import Architecture, Hyperparameters, SlidingLayers

# Converters write these, and llama.cpp has constants in their place.
_FIXED = (
    "activation_sparsity_scale",
    "altup.active_idx",
    "altup.num_inputs",
    "attention.shared_kv_layers",
    "embedding_length_per_layer_input",
    "final_logit_softcapping",
)


def _without_fixed_settings(keys: Hyperparameters) -> None:
    for key in _FIXED:
        keys.pop(key, None)


ARCHITECTURE = Architecture(
    own_keys=("attention.sliding_window", "attention.layer_norm_rms_epsilon"),
    applies_scales=True,
    old_builds_apply_scales=True,
    # Q's scale is applied only in the layers that have a cache of their own.
    ignores_scales_of=("attn_q.weight", "ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"),
    sliding_layers=SlidingLayers(5),
    key_defaults={"rope.freq_base_swa": 10000.0},
    adjust_keys=_without_fixed_settings,
    has_uniform_layers=True,
    takes_fused_qkv=True,
)
