"""Whether changed keys still describe the tensors.

Architectures differ in how keys give shapes, so a rule counts only where it held before the change.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..common.errors import some
from ..container.header import TensorInfo
from ..container.values import Metadata
from ..runtimes.architectures import architecture_name, hyperparameter
from ..runtimes.hyperparameters import effective_hyperparameters
from ..tensors.names import layer_of, without_layer

_Get = Callable[[str], int]  # a hyperparameter in one layer, or 0
_ROWS, _COLUMNS, _STACK = -2, -1, 0


def _heads(get: _Get, kind: str, length: str) -> int:
    return get(f"attention.{kind}") * get(f"attention.{length}")


def _latent_heads(get: _Get, length: str) -> int:
    return _heads(get, "head_count", f"{length}_mla") or _heads(get, "head_count", length)


def _fused(get: _Get) -> int:
    keys = _heads(get, "head_count", "key_length") + _heads(get, "head_count_kv", "key_length")
    return keys + _heads(get, "head_count_kv", "value_length")


def _expert_width(get: _Get) -> int:
    return get("expert_feed_forward_length") or get("feed_forward_length")


def _shared_width(get: _Get) -> int:
    return get("expert_shared_feed_forward_length") or _expert_width(get) * max(get("expert_shared_count"), 1)


# A tensor without its layer, one of its axes, and the key or the formula that gives its size.
_RULES: list[tuple[str, int, str | Callable[[_Get], int]]] = [
    ("token_embd.weight", _COLUMNS, "embedding_length"),
    ("position_embd.weight", _ROWS, "context_length"),
    ("attn_norm.weight", _COLUMNS, "embedding_length"),
    ("attn_q.weight", _ROWS, lambda get: _latent_heads(get, "key_length")),
    ("attn_q.weight", _ROWS, lambda get: _heads(get, "head_count", "key_length_swa")),
    ("attn_k.weight", _ROWS, lambda get: _heads(get, "head_count_kv", "key_length")),
    ("attn_v.weight", _ROWS, lambda get: _heads(get, "head_count_kv", "value_length")),
    ("attn_v.weight", _ROWS, lambda get: _heads(get, "head_count_kv", "value_length_swa")),
    ("attn_qkv.weight", _ROWS, _fused),
    ("attn_output.weight", _COLUMNS, lambda get: _latent_heads(get, "value_length")),
    ("attn_q_norm.weight", _COLUMNS, "attention.key_length"),
    ("attn_q_a.weight", _ROWS, "attention.q_lora_rank"),
    ("attn_q_b.weight", _ROWS, lambda get: _latent_heads(get, "key_length")),
    ("attn_kv_a_norm.weight", _COLUMNS, "attention.kv_lora_rank"),
    ("attn_kv_a_mqa.weight", _ROWS, lambda get: get("attention.kv_lora_rank") + get("rope.dimension_count")),
    ("attn_kv_a_mqa.weight", _ROWS, lambda get: _heads(get, "head_count_kv", "key_length")),
    ("attn_k_b.weight", _ROWS, "attention.value_length"),
    ("rope_freqs.weight", _COLUMNS, lambda get: get("rope.dimension_count") // 2),
    ("rope_factors_long.weight", _COLUMNS, lambda get: get("rope.dimension_count") // 2),
    ("ffn_down.weight", _COLUMNS, "feed_forward_length"),
    ("ffn_down_exps.weight", _STACK, "expert_count"),
    ("ffn_down_exps.weight", _COLUMNS, _expert_width),
    ("ffn_up_exps.bias", _COLUMNS, "expert_feed_forward_length"),
    ("ffn_down_shexp.weight", _COLUMNS, _shared_width),
    ("ssm_conv1d.weight", _COLUMNS, "ssm.conv_kernel"),
    (
        "ssm_conv1d.weight",
        _ROWS,
        lambda get: get("ssm.inner_size") + 2 * get("ssm.group_count") * get("ssm.state_size"),
    ),
    ("ssm_out.weight", _COLUMNS, "ssm.inner_size"),
    ("ssm_a", _COLUMNS, "ssm.state_size"),
    ("ssm_dt.weight", _COLUMNS, "ssm.time_step_rank"),
    ("ssm_dt.bias", _COLUMNS, "ssm.time_step_rank"),
    ("shortconv.conv.weight", _COLUMNS, "shortconv.l_cache"),
    ("per_layer_proj_norm.weight", _COLUMNS, "embedding_length_per_layer_input"),
]


def misfits(before: Metadata, after: Metadata, tensors: Mapping[str, TensorInfo]) -> list[str]:
    """The problem, if the keys gave the tensors' shapes and layers before, and no longer do."""
    prefix = f"{architecture_name(before)}."
    changed = [key for key in before | after if key.startswith(prefix) and before.get(key) != after.get(key)]
    if not changed or "tokenizer.ggml.tokens" not in after:
        return []
    old, new = effective_hyperparameters(before), effective_hyperparameters(after)
    lost_facts = _facts_that_fit(before, old, tensors) - _facts_that_fit(after, new, tensors)
    broken = [*_broken_shapes(old, new, tensors), *sorted(lost_facts)]
    if not broken:
        return []
    return [f"With the change to {some(changed)}, the keys no longer fit the tensors: {broken[0]}."]


def _broken_shapes(old: Mapping[str, Any], new: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> Iterator[str]:
    for name, tensor in tensors.items():
        role, layer = without_layer(name), layer_of(name) or 0
        for _, axis, rule in (it for it in _RULES if it[0] == role and len(tensor.shape) >= max(-it[1], 1)):
            was, now = (_size(rule, keys, layer) for keys in (old, new))
            size = tensor.shape[axis]
            is_gated = role == "attn_q.weight" and size == 2 * was  # a gate for each query lies beside it
            if now != was and size != now and (size == was or is_gated):
                yield f"{name} has the shape {list(tensor.shape)}, and they give {now} in place of {was}"


def _size(rule: str | Callable[[_Get], int], keys: Mapping[str, Any], layer: int) -> int:
    def get(key: str) -> int:
        value = keys.get(key)
        if isinstance(value, list):
            value = value[layer] if layer < len(value) else None
        return value if isinstance(value, int) else 0

    return get(rule) if isinstance(rule, str) else rule(get)


def _facts_that_fit(keys: Metadata, effective: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> set[str]:
    """The facts about layers and heads that these keys agree with, each in words."""

    def layers_with(part: str) -> set[int]:
        return {layer for name in tensors if part in name and (layer := layer_of(name)) is not None}

    def stated(key: str) -> Any:
        return hyperparameter(keys, key) or 0

    count, mtp = max(layers_with(""), default=-1) + 1, len(layers_with(".nextn."))
    first_experts, recurrent = min(layers_with("_exps."), default=None), layers_with(".ssm_")
    said_recurrent = {layer for layer in range(count) if _size("attention.recurrent_layers", effective, layer)}
    rotated, head = (_size(key, effective, 0) for key in ("rope.dimension_count", "attention.key_length"))
    facts = {
        f"there are {count} layers": stated("block_count") == count,
        f"{mtp} layers are for MTP": stated("nextn_predict_layers") == mtp,
        f"the experts begin in layer {first_experts}": stated("leading_dense_block_count") == first_experts,
        f"the recurrent layers are {some(map(str, sorted(recurrent)))}": said_recurrent == recurrent,
        "RoPE turns pairs of a head's values": 0 < rotated <= head and not rotated % 2,
    }
    return {text for text, fits in facts.items() if fits}
