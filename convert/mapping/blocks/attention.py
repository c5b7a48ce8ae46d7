"""Multi-head and grouped-query attention: projections, norms, sliding windows and KV-cache scales."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from gguf_tools.common.arrays import Indices
from gguf_tools.common.diagnostics import minor_difference, note
from gguf_tools.tensors.operations import reshape

from ...checkpoint.raw import FLOATS
from ..builder import Model, Scope
from ..config import Decoder

# The names that producers give them. ModelOpt says `k_proj.k_scale` even where there is no `k_proj`.
KV_CACHE_SCALES = r".*(\.k_proj\.k|\.v_proj\.v|(attn|attention|mixer)\.(k|v|kv))_scale$"


def add_projections(
    layer: Scope,
    config: Decoder,
    *,
    paired: bool = False,
    order: Callable[[int, int], Indices] | None = None,
    bias: bool = False,
    out_bias: bool = False,
    module: str = "self_attn",
    out_module: str = "o_proj",
) -> None:
    """Map Q, K, V and the output, with any KV-cache scales.

    `paired` reorders Q and K for an architecture whose RoPE rotates neighbouring elements. `order` gives any other
    order of their rows, from the number of heads and their size. `bias` is for Q, K and V.
    """
    block, hidden = layer.at(module), config.hidden_size
    order = rope_permutation if paired else order
    q_order = order(config.num_attention_heads, config.head_size) if order else None
    k_order = order(config.kv_heads, config.head_size) if order else None
    block.linear("attn_q", "q_proj", config.q_size, hidden, bias=bias, order=q_order)
    block.linear("attn_k", "k_proj", config.kv_size, hidden, bias=bias, order=k_order)
    block.linear("attn_v", "v_proj", config.kv_size, hidden, bias=bias)
    block.linear("attn_output", out_module, hidden, config.q_size, bias=out_bias)
    declare_values(block, config)
    add_kv_cache_scales(block)


def declare_values(block: Scope, config: Decoder, *, is_fused: bool = False) -> None:
    """Declare that V feeds the output, which reads each value head once for every query head that shares it."""
    first = config.q_size + config.kv_size if is_fused else 0
    producer, outputs = "attn_qkv" if is_fused else "attn_v", range(first, first + config.kv_size)
    block.feeds(producer, ["attn_output"], outputs, config.kv_heads, config.num_attention_heads // config.kv_heads)


@lru_cache(maxsize=8)
def rope_permutation(heads: int, head_size: int) -> Indices:
    """The order of rows that puts each head's elements i and i + half side by side.

    transformers rotates those two together, and llama.cpp's Llama-style architectures rotate neighbours.
    """
    by_half = np.arange(heads * head_size).reshape(heads, 2, head_size // 2)
    return by_half.swapaxes(1, 2).reshape(-1)


def add_qk_norms(layer: Scope, q_size: int, k_size: int) -> None:
    """Map the norms of Q and K. The sizes are a head's, or a whole projection's."""
    layer.norm("attn_q_norm", "self_attn.q_norm", q_size)
    layer.norm("attn_k_norm", "self_attn.k_norm", k_size)


def add_with_qk_norms(layer: Scope, config: Decoder) -> None:
    """Map attention as Qwen3 has it: no biases, and a norm on each head's Q and K."""
    add_projections(layer, config)
    add_qk_norms(layer, config.head_size, config.head_size)


def add_kv_cache_scales(block: Scope) -> None:
    """Map the scales of an FP8 KV cache, if the checkpoint has them under any producer's name."""
    weights = block.model.weights
    if weights is None:
        return
    for letter in "kv":
        # Old checkpoints have one `kv_scale` for both. The last name that is there wins.
        shared = ("kv_scale", "attn.kv_scale")
        for name in (*shared, f"{letter}_proj.{letter}_scale", f"{letter}_scale", f"attn.{letter}_scale"):
            stored = weights.tensors.get(block.origin + name)
            if stored is None:
                continue
            scale = block.read(name, *stored.shape)
            if stored.count != 1:
                _note_left_out(block.model, "llama.cpp takes one a layer, not several")
            elif stored.dtype in FLOATS and not 0 < stored.numbers()[0] < math.inf:
                _note_left_out(block.model, "llama.cpp divides by them, and some are not finite and positive")
            else:
                block.put(f"attn_{letter}.{letter}_scale", reshape(scale, (1,)))


def leave_out_kv_cache_scales(model: Model) -> None:
    """Drop the scales that the family did not map, as those of latent attention or of a layer with no cache.

    They only fit K and V into an FP8 cache, so the model computes the same without them.
    """
    if model.root.leave_out(KV_CACHE_SCALES):
        _note_left_out(model, f"they have no place in this attention of {model.architecture}")


def _note_left_out(model: Model, reason: str) -> None:
    model.warnings.append(note("kv-scales-left-out", "kv_scale", f"KV-cache scales are left out: {reason}."))


def set_sliding_window(model: Model, window: int, slides: list[bool]) -> None:
    """Write the window's size, and for each layer whether it uses the window."""
    if any(slides):  # without causality, transformers' window reaches both ways, and llama.cpp's only limits the past
        model.require(f"{model.architecture}.attention.causal" not in model.keys, "is_causal false with a window")
    model.set({"attention.sliding_window": window, "attention.sliding_window_pattern": slides})


def limit_context_to_window(model: Model, config: Decoder, window: int | None) -> None:
    """For an architecture with no sliding window in llama.cpp, which is right only while the window holds all."""
    if window and window < config.max_position_embeddings:
        model.set({"context_length": window})
        model.warnings.append(
            minor_difference(
                "context-cut-to-window",
                "sliding_window",
                f"llama.cpp's {model.architecture} architecture has no sliding window, so the context length is "
                f"written as the window's {window}, not {config.max_position_embeddings}.",
            )
        )


def require_full_heads(model: Model, config: Decoder) -> None:
    """Refuse a head size of its own, for an architecture in which llama.cpp derives it from the hidden size."""
    model.require(config.q_size == config.hidden_size, "heads that do not add up to hidden_size")
