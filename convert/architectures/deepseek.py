"""DeepSeek V2 and V3, and Kimi K2, which is a V3: latent attention, and experts beside shared ones."""

from typing import Literal

import numpy as np
from pydantic import Field

from gguf_tools.tensors.operations import reshape, take, transpose

from ..checkpoint.fields import Count, Flag, Layers, Length, Positive, Size
from ..mapping.blocks import decoder, experts, mtp
from ..mapping.blocks.experts import EXPERT_COUNT, Gating, GroupedExperts
from ..mapping.blocks.rope import Rope, Runs, add_rope, rope_of
from ..mapping.builder import Model, Role, Scope
from ..mapping.family import family


class DeepSeek(GroupedExperts):
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    first_k_dense_replace: Count
    moe_layer_freq: Literal[1] = 1
    rope_interleave: Flag = True
    num_nextn_predict_layers: Count = 0


class DeepSeekV2(DeepSeek):
    vocab_size: Size = 102400
    intermediate_size: Size = 11008
    max_position_embeddings: Length = 2048
    first_k_dense_replace: Count = 0
    n_routed_experts: Size = Field(64, validation_alias=EXPERT_COUNT)
    n_shared_experts: Count | None = 2
    moe_intermediate_size: Size = 1407
    norm_topk_prob: Flag = False
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"


class DeepSeekV3(DeepSeek):
    vocab_size: Size = 129280
    hidden_size: Size = 7168
    intermediate_size: Size = 18432
    num_hidden_layers: Layers = 61
    num_attention_heads: Size = 128
    max_position_embeddings: Length = 4096
    first_k_dense_replace: Count = 3
    n_routed_experts: Size = Field(256, validation_alias=EXPERT_COUNT)
    moe_intermediate_size: Size = 2048
    n_group: Count | None = 8
    topk_group: Count | None = 4
    routed_scaling_factor: Positive = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    num_nextn_predict_layers: Count = 1


@family(DeepSeekV2, "deepseek_v2", "DeepseekV2ForCausalLM")
def deepseek_v2(model: Model, config: DeepSeekV2) -> None:
    is_grouped = config.topk_method != "greedy"
    _deepseek(model, config if is_grouped else config.model_copy(update={"n_group": 1}), Gating.SOFTMAX)
    model.require(not config.norm_topk_prob, "norm_topk_prob on V2")
    if is_grouped:
        model.warnings.append(
            "llama.cpp ranks a group of experts by its best two, and this model by its best one, so some tokens get "
            "other experts. Any converter's file has this limit."
        )


@family(DeepSeekV3, "deepseek_v3", "DeepseekV3ForCausalLM")
@family(DeepSeekV3, "kimi_k2", "KimiK25ForConditionalGeneration")
def deepseek_v3(model: Model, config: DeepSeekV3) -> None:
    _deepseek(model, config, Gating.SIGMOID)


def feed_forward(layer: Scope, config: GroupedExperts, dense_layers: int, gating: Gating) -> None:
    block, hidden, width = layer.at("mlp"), config.hidden_size, config.moe_intermediate_size
    if layer.index < dense_layers:
        decoder.gated_mlp(block, hidden, config.intermediate_size)
        return
    experts.router(block, config.n_routed_experts, hidden)
    if gating == Gating.SIGMOID:
        experts.balancing_bias(block.at("gate"), config.n_routed_experts)
    experts.routed_experts(block, config.n_routed_experts, hidden, width)
    if config.n_shared_experts:
        decoder.gated_mlp(block.at("shared_experts"), hidden, width * config.n_shared_experts, suffix="_shexp")


def _deepseek(model: Model, config: DeepSeek, gating: Gating) -> None:
    count = config.num_hidden_layers
    decoder.begin(model, "deepseek2", config)
    model.require(not config.attention_bias and config.rope_interleave, "attention_bias, or no rope_interleave")
    model.require(config.n_shared_experts, "no shared expert")
    model.require(not (config.q_lora_rank and count in (26, 27)), f"a q_lora_rank in {count} layers, as no Lite has")
    experts.add_grouped_keys(model, config, gating)
    _add_rope(model, rope_of(config), config.qk_rope_head_dim)
    model.set(
        {
            "leading_dense_block_count": config.first_k_dense_replace,
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "attention.kv_lora_rank": config.kv_lora_rank,
            # The cache holds the latent vector, as one head.
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
        }
    )
    decoder.frame(model, config)
    for layer in model.layers(count):
        decoder.layer_norms(layer, config.hidden_size)
        _latent_attention(layer.at("self_attn"), config)
        feed_forward(layer, config, config.first_k_dense_replace, gating)
    if [name for layer in mtp.layers_after(model, count) for name in layer.leave_out("")]:
        model.warnings.append("The MTP layers are left out, as llama.cpp's converter leaves them out for this family.")
    else:
        mtp.follow_weights(model, count, config.num_nextn_predict_layers, 0)


def _add_rope(model: Model, rope: Rope, size: int) -> None:
    """YaRN's gain goes into the attention scale, and the runtime derives all of it from one key."""
    is_yarn = rope.rope_type == "yarn"
    is_even = rope.mscale == rope.mscale_all_dim > 0 and rope.attention_factor in (None, 1)
    model.require(
        is_even if is_yarn else rope.rope_type == "default", "RoPE scaling other than YaRN with equal mscales"
    )
    add_rope(model, rope, size, Runs.NEAR_RAMP)
    if is_yarn:
        model.keys.pop(f"{model.architecture}.rope.scaling.attn_factor", None)
        model.set({"rope.scaling.yarn_log_multiplier": 0.1 * rope.mscale_all_dim})


def _latent_attention(block: Scope, config: DeepSeek) -> None:
    hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
    plain, value = config.qk_nope_head_dim, config.v_head_dim
    queries = heads * (plain + config.qk_rope_head_dim)
    if rank := config.q_lora_rank:
        block.linear("attn_q_a", "q_a_proj", rank, hidden)
        block.norm("attn_q_a_norm", "q_a_layernorm", rank)
        block.linear("attn_q_b", "q_b_proj", queries, rank)
    else:
        block.linear("attn_q", "q_proj", queries, hidden)
    block.linear("attn_kv_a_mqa", "kv_a_proj_with_mqa", latent + config.qk_rope_head_dim, hidden)
    block.norm("attn_kv_a_norm", "kv_a_layernorm", latent)
    both = reshape(block.read("kv_b_proj.weight", heads * (plain + value), latent), (heads, plain + value, latent))
    block.put("attn_k_b.weight", transpose(take(both, -2, np.arange(plain))), Role.MATMUL)
    block.put("attn_v_b.weight", take(both, -2, plain + np.arange(value)), Role.MATMUL)
    block.linear("attn_output", "o_proj", hidden, heads * value)
    block.leave_out(r"([kv]_proj\.|kv_b_proj\.|attn\.)?[kv]_scale")  # they are for a cache of keys, not of latents
