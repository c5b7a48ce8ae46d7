"""Qwen3-Next and Qwen3.5: gated delta-net layers, with full attention in some."""

from collections.abc import Callable, Iterator

import numpy as np
from pydantic import Field

from gguf_tools.common.arrays import Indices
from gguf_tools.tensors.operations import take

from ..checkpoint.fields import Count, Flag, Layers, Positive, Size
from ..mapping.blocks import decoder, mtp
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.blocks.rope import Runs, rope_of
from ..mapping.blocks.state_space import convolution, decay
from ..mapping.builder import Model, Role, Scope
from ..mapping.family import family
from .qwen2 import Qwen2, QwenMoe, add_moe_keys, begin_qwen, moe_block


class Hybrid(Qwen2):
    num_attention_heads: Size = 16
    head_dim: Size | None = 256
    partial_rotary_factor: Positive | None = 0.25
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    mtp_num_hidden_layers: Count = 0

    @property
    def key_size(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def value_size(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim


class Qwen35(Hybrid):
    vocab_size: Size = 248320
    intermediate_size: Size = 12288
    num_key_value_heads: Size | None = 4


class Qwen3Next(Hybrid, QwenMoe):
    hidden_size: Size = 2048
    intermediate_size: Size = 5632
    num_hidden_layers: Layers = 48
    num_key_value_heads: Size | None = 2
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: Size = Field(512, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 10
    norm_topk_prob: Flag = True


class Qwen35Moe(Qwen3Next):
    vocab_size: Size = 248320
    num_hidden_layers: Layers = 40
    num_experts: Size = Field(256, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 8


@family(Qwen3Next, "qwen3_next", "Qwen3NextForCausalLM")
def qwen3_next(model: Model, config: Qwen3Next) -> None:
    for mlp in _layers(model, "qwen3next", config, _fused_delta_net):
        moe_block(mlp, config)
    add_moe_keys(model, config, normalizes=True)


@family(Qwen35, "qwen3_5_text", "Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
def qwen35(model: Model, config: Qwen35) -> None:
    for mlp in _layers(model, "qwen35", config, _split_delta_net):
        decoder.gated_mlp(mlp, config.hidden_size, config.intermediate_size)
    _add_sections(model, config)


@family(Qwen35Moe, "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
def qwen35_moe(model: Model, config: Qwen35Moe) -> None:
    for mlp in _layers(model, "qwen35moe", config, _split_delta_net):
        moe_block(mlp, config)
    add_moe_keys(model, config, normalizes=True)
    _add_sections(model, config)


def _add_sections(model: Model, config: Hybrid) -> None:
    model.set({"rope.dimension_sections": [*(rope_of(config).mrope_section or [11, 11, 10]), 0, 0, 0][:4]})


def _layers(
    model: Model, architecture: str, config: Hybrid, delta_net: Callable[[Scope, Hybrid], None]
) -> Iterator[Scope]:
    model.norms_start_at_zero = True
    begin_qwen(model, architecture, config, Runs.PARTIAL)
    model.require(not config.attention_bias, "attention_bias")
    model.require(config.linear_key_head_dim == config.linear_value_head_dim, "linear heads of two sizes")
    model.require(config.linear_num_value_heads % config.linear_num_key_heads == 0, "key heads with uneven shares")
    model.require(config.value_size <= 1 << 22, f"{config.value_size} linear values")
    count, has_mtp = config.num_hidden_layers, model.root.has("mtp.")
    is_recurrent = config.layers_of("linear_attention", config.full_attention_interval) + [False] * has_mtp
    mtp.follow_weights(model, count, config.mtp_num_hidden_layers, int(has_mtp))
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
    layers = list(model.layers(count))
    if has_mtp:
        extra = Scope(model, f"blk.{count}.", "mtp.", count)
        mtp.joining(extra, config.hidden_size, "fc", ("pre_fc_norm_embedding", "pre_fc_norm_hidden"))
        extra.norm("nextn.shared_head_norm", "norm", config.hidden_size)
        layers.append(extra.at("layers.0"))
    for layer in layers:
        decoder.layer_norms(layer, config.hidden_size, "post_attention_norm")
        if is_recurrent[layer.index]:
            delta_net(layer.at("linear_attn"), config)
        else:
            _gated_attention(layer, config)
        yield layer.at("mlp")


def _gated_attention(layer: Scope, config: Hybrid) -> None:
    block, hidden = layer.at("self_attn"), config.hidden_size
    for letter, size in (("q", 2 * config.q_size), ("k", config.kv_size), ("v", config.kv_size)):
        block.linear(f"attn_{letter}", f"{letter}_proj", size, hidden)
    block.linear("attn_output", "o_proj", hidden, config.q_size)
    decoder.qk_norms(layer, config.head_size, config.head_size)
    decoder.cache_scales(block)


def _fused_delta_net(block: Scope, config: Hybrid) -> None:
    fused = block.read("in_proj_qkvz.weight", 2 * config.key_size + 2 * config.value_size, config.hidden_size)
    mixed, gate = _by_kind(config)
    block.put("attn_qkv.weight", take(fused, -2, mixed), Role.MATMUL)
    block.put("attn_gate.weight", take(fused, -2, gate), Role.MATMUL)
    block.linear("ssm_ba", "in_proj_ba", 2 * config.linear_num_value_heads, config.hidden_size)
    _recurrence(block, config, np.arange(config.linear_num_value_heads))


def _by_kind(config: Hybrid) -> tuple[Indices, Indices]:
    """Qwen3-Next stores q, k, v and z head by head. llama.cpp takes all q, all k and all v, and z apart."""
    heads, key = config.linear_num_key_heads, config.linear_key_head_dim
    rows = np.arange(2 * config.key_size + 2 * config.value_size).reshape(heads, -1)
    *mixed, gate = (
        part.reshape(-1) for part in np.split(rows, [key, 2 * key, 2 * key + config.value_size // heads], 1)
    )
    return np.concatenate(mixed), gate


def _split_delta_net(block: Scope, config: Hybrid) -> None:
    hidden, heads = config.hidden_size, _tiled_heads(config)
    values, channels = _orders(config, heads)
    block.linear("attn_qkv", "in_proj_qkv", len(channels), hidden, order=channels)
    block.linear("attn_gate", "in_proj_z", len(values), hidden, order=values)
    block.linear("ssm_alpha", "in_proj_a", len(heads), hidden, order=heads)
    block.linear("ssm_beta", "in_proj_b", len(heads), hidden, order=heads)
    _recurrence(block, config, heads)


def _tiled_heads(config: Hybrid) -> Indices:
    """Qwen3.5 groups the value heads by their key head; llama.cpp goes round the key heads."""
    return np.arange(config.linear_num_value_heads).reshape(config.linear_num_key_heads, -1).T.reshape(-1)


def _orders(config: Hybrid, heads: Indices) -> tuple[Indices, Indices]:
    """For an order of the value heads: that of the values, and that of q, k and v together."""
    values = np.arange(config.value_size).reshape(len(heads), -1)[heads].reshape(-1)
    return values, np.concatenate([np.arange(2 * config.key_size), 2 * config.key_size + values])


def _recurrence(block: Scope, config: Hybrid, heads: Indices) -> None:
    values, channels = _orders(config, heads)
    block.put("ssm_conv1d.weight", take(convolution(block, len(channels), config.linear_conv_kernel_dim), -2, channels))
    block.put("ssm_a", take(decay(block, len(heads)), -1, heads))
    block.put("ssm_dt.bias", take(block.read("dt_bias", len(heads)), -1, heads))
    block.put(
        "ssm_norm.weight", block.read("norm.weight", config.linear_value_head_dim)
    )  # the one norm stored as it is
    output = block.read("out_proj.weight", config.hidden_size, config.value_size)
    block.put("ssm_out.weight", take(output, -1, values), Role.MATMUL)
