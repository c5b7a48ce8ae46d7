"""Attention whose Q, K and V are one matrix in the checkpoint."""

from functools import lru_cache

import numpy as np

from gguf_tools.common.arrays import Indices
from gguf_tools.tensors.operations import take

from ..builder import Role, Scope
from ..config import Decoder
from .attention import add_kv_cache_scales, declare_values, rope_permutation


def add_projections(
    block: Scope,
    config: Decoder,
    module: str,
    out_module: str,
    *,
    interleaved: bool = False,
    bias: bool = False,
    out_bias: bool = False,
) -> None:
    """Map the fused projection `module` and the output, with any KV-cache scales.

    llama.cpp wants all of Q, then K, then V. `interleaved` says that the checkpoint goes by key-value head instead.
    """
    hidden, rows = config.hidden_size, config.q_size + 2 * config.kv_size
    order = None
    if interleaved and config.kv_heads > 1:
        order = qkv_order(config.num_attention_heads, config.kv_heads, config.head_size)
    block.linear("attn_qkv", module, rows, hidden, bias=bias, order=order)
    block.linear("attn_output", out_module, hidden, config.q_size, bias=out_bias)
    declare_values(block, config, is_fused=True)
    add_kv_cache_scales(block)


def add_split(block: Scope, config: Decoder, module: str, out_module: str, *, interleaved: bool = False) -> None:
    """Map `module` as a separate Q, K and V, for an architecture whose RoPE rotates neighbours, and the output.

    `interleaved` says that the checkpoint goes by key-value head.
    """
    heads, size, total = config.num_attention_heads, config.head_size, config.q_size + 2 * config.kv_size
    fused = block.read(f"{module}.weight", total, config.hidden_size)
    order = qkv_order(heads, config.kv_heads, size) if interleaved else np.arange(total)
    q, k, v = np.split(order, [config.q_size, config.q_size + config.kv_size])
    rows = {"q": q[rope_permutation(heads, size)], "k": k[rope_permutation(config.kv_heads, size)], "v": v}
    for letter, own in rows.items():
        block.put(f"attn_{letter}.weight", take(fused, -2, own), Role.MATMUL)
    block.linear("attn_output", out_module, config.hidden_size, config.q_size)
    declare_values(block, config)


@lru_cache(maxsize=8)
def qkv_order(heads: int, kv_heads: int, head_size: int) -> Indices:
    """The rows of Q, then of K, then of V, in a matrix that holds each key-value head's queries, key and value."""
    groups = np.arange((heads + 2 * kv_heads) * head_size).reshape(kv_heads, -1, head_size)
    queries, keys, values = groups[:, :-2], groups[:, -2], groups[:, -1]
    return np.concatenate([queries.ravel(), keys.ravel(), values.ravel()])
