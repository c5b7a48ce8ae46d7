"""Gated delta-net layers: the linear attention of Qwen3-Next and Qwen3.5."""

import numpy as np

from gguf_tools.common.arrays import Indices
from gguf_tools.tensors.operations import take

from ...checkpoint.fields import Size
from ..builder import Model, Role, Scope
from ..config import Decoder
from .state_space import read_convolution, read_decay

_MAX_VALUE_SIZE = 1 << 22


class DeltaNet(Decoder):
    """The sizes of the delta-net layers, and how often a layer has full attention instead."""

    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32

    @property
    def key_size(self) -> int:
        """The width of K, and of Q, over all heads."""
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def value_size(self) -> int:
        """The width of V, and of the gate Z, over all heads."""
        return self.linear_num_value_heads * self.linear_value_head_dim


def require_supported_heads(model: Model, config: DeltaNet) -> None:
    """Refuse heads that llama.cpp's delta net cannot run."""
    model.require(config.linear_key_head_dim == config.linear_value_head_dim, "linear heads of two sizes")
    model.require(config.linear_num_value_heads % config.linear_num_key_heads == 0, "key heads with uneven shares")
    model.require(config.value_size <= _MAX_VALUE_SIZE, f"{config.value_size} linear values")


def set_sizes(model: Model, config: DeltaNet, is_recurrent: list[bool]) -> None:
    """Write the sizes, under llama.cpp's state-space keys, and for each layer whether it is a delta net."""
    model.set(
        {
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.value_size,
            "attention.recurrent_layers": is_recurrent,
            "full_attention_interval": config.full_attention_interval,  # for runtimes from before the list
        }
    )


def add_fused(block: Scope, config: DeltaNet) -> None:
    """Map a block with one input projection for Q, K, V and Z and one for beta and alpha, as in Qwen3-Next."""
    qkvz = block.read("in_proj_qkvz.weight", 2 * config.key_size + 2 * config.value_size, config.hidden_size)
    qkv_rows, z_rows = _qkv_and_z_rows(config)
    block.put("attn_qkv.weight", take(qkvz, -2, qkv_rows), Role.MATMUL)
    block.put("attn_gate.weight", take(qkvz, -2, z_rows), Role.MATMUL)
    block.linear("ssm_ba", "in_proj_ba", 2 * config.linear_num_value_heads, config.hidden_size)
    _add_recurrence(block, config, np.arange(config.linear_num_value_heads))


def add_split(block: Scope, config: DeltaNet) -> None:
    """Map a block with input projections for QKV, Z, alpha and beta, as in Qwen3.5."""
    hidden = config.hidden_size
    head_order = _tiled_head_order(config)
    value_order = _value_order(config, head_order)
    qkv_order = _qkv_order(config, value_order)
    block.linear("attn_qkv", "in_proj_qkv", len(qkv_order), hidden, order=qkv_order)
    block.linear("attn_gate", "in_proj_z", len(value_order), hidden, order=value_order)
    block.linear("ssm_alpha", "in_proj_a", len(head_order), hidden, order=head_order)
    block.linear("ssm_beta", "in_proj_b", len(head_order), hidden, order=head_order)
    _add_recurrence(block, config, head_order)


def _add_recurrence(block: Scope, config: DeltaNet, head_order: Indices) -> None:
    """Map all that follows the input projections, with the value heads in `head_order`."""
    heads = len(head_order)
    value_order = _value_order(config, head_order)
    qkv_order = _qkv_order(config, value_order)
    convolution = read_convolution(block, len(qkv_order), config.linear_conv_kernel_dim)
    block.put("ssm_conv1d.weight", take(convolution, -2, qkv_order))
    block.put("ssm_a", take(read_decay(block, heads), -1, head_order))
    block.put("ssm_dt.bias", take(block.read("dt_bias", heads), -1, head_order))
    # Unlike the model's other norms, this one is not stored minus one.
    block.put("ssm_norm.weight", block.read("norm.weight", config.linear_value_head_dim))
    output = block.read("out_proj.weight", config.hidden_size, config.value_size)
    block.put("ssm_out.weight", take(output, -1, value_order), Role.MATMUL)


def _qkv_and_z_rows(config: DeltaNet) -> tuple[Indices, Indices]:
    """Qwen3-Next stores Q, K, V and Z head by head. llama.cpp takes all Q, all K and all V, and Z apart."""
    heads, key = config.linear_num_key_heads, config.linear_key_head_dim
    value = config.value_size // heads
    rows_by_head = np.arange(2 * config.key_size + 2 * config.value_size).reshape(heads, -1)
    q, k, v, z = np.split(rows_by_head, [key, 2 * key, 2 * key + value], axis=1)
    return np.concatenate([q.ravel(), k.ravel(), v.ravel()]), z.ravel()


def _tiled_head_order(config: DeltaNet) -> Indices:
    """Qwen3.5 groups the value heads by their key head; llama.cpp goes round the key heads."""
    by_key_head = np.arange(config.linear_num_value_heads).reshape(config.linear_num_key_heads, -1)
    return by_key_head.T.ravel()


def _value_order(config: DeltaNet, head_order: Indices) -> Indices:
    by_head = np.arange(config.value_size).reshape(len(head_order), -1)
    return by_head[head_order].ravel()


def _qkv_order(config: DeltaNet, value_order: Indices) -> Indices:
    qk_size = 2 * config.key_size
    return np.concatenate([np.arange(qk_size), qk_size + value_order])
