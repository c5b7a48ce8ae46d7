"""Llama 4. llama.cpp fixes most of its attention settings, so the config must match them."""

from pydantic import Field

from ..checkpoint.fields import Flag, Layers, Length, Positive, Size
from ..mapping.blocks import decoder, experts
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.blocks.rope import Runs, add_rope, rope_of
from ..mapping.builder import Model
from ..mapping.config import Decoder
from ..mapping.family import family
from .smollm3 import require_no_rope_in_fourth


class Llama4(Decoder):
    vocab_size: Size = 202048
    hidden_size: Size = 5120
    intermediate_size: Size = 8192
    intermediate_size_mlp: Size = 16384
    num_hidden_layers: Layers = 48
    num_attention_heads: Size = 40
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Length = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive | None = 5e5
    num_local_experts: Size = Field(16, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 1
    interleave_moe_layer_step: Size = 1
    use_qk_norm: Flag = True
    no_rope_layers: list[bool] | None = None
    no_rope_layer_interval: Size = 4
    attention_chunk_size: Length | None = 8192
    attn_temperature_tuning: int = 1
    floor_scale: float = 8192
    attn_scale: float = 0.1


@family(Llama4, "llama4_text", "Llama4ForCausalLM", "Llama4ForConditionalGeneration")
def llama4(model: Model, config: Llama4) -> None:
    count, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size
    decoder.begin(model, "llama4", config)
    model.require(not config.attention_bias, "attention_bias")
    model.require(config.use_qk_norm == (count != 128), f"use_qk_norm {config.use_qk_norm} with {count} experts")
    tuning = (config.attention_chunk_size, bool(config.attn_temperature_tuning), config.floor_scale, config.attn_scale)
    model.require(tuning == (8192, True, 8192, 0.1), "another attention_chunk_size or temperature tuning")
    require_no_rope_in_fourth(model, config.num_hidden_layers, config.no_rope_layers, config.no_rope_layer_interval)
    add_rope(model, rope_of(config), config.head_size, Runs.TABLE)
    experts.add_expert_keys(model, count, config.num_experts_per_tok, width)
    step = config.interleave_moe_layer_step
    model.set({"feed_forward_length": config.intermediate_size_mlp, "interleave_moe_layer_step": step})
    decoder.frame(model, config)
    for layer in model.layers(config.num_hidden_layers):
        decoder.layer_norms(layer, hidden)
        decoder.attention(layer, config)  # unlike Llama 3, it already rotates neighbours
        block = layer.at("feed_forward")
        if (layer.index + 1) % step:
            decoder.gated_mlp(block, hidden, config.intermediate_size_mlp)
        else:
            experts.router(block, count, hidden, "router")
            experts.routed_experts(block, count, hidden, width, transposed=True)
            decoder.gated_mlp(block.at("shared_expert"), hidden, width, suffix="_shexp")
