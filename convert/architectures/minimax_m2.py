"""MiniMax-M2."""

from typing import Literal

from pydantic import Field

from ..checkpoint.fields import Layers, Length, Positive, Size
from ..mapping.blocks import decoder, experts
from ..mapping.blocks.experts import EXPERT_COUNT, Gating
from ..mapping.blocks.rope import Runs, add_rope, rope_of
from ..mapping.builder import Model
from ..mapping.config import Decoder
from ..mapping.family import family


class MiniMaxM2(Decoder):
    vocab_size: Size = 200064
    hidden_size: Size = 3072
    intermediate_size: Size = 1536
    num_hidden_layers: Layers = 62
    num_attention_heads: Size = 48
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Length = 196608
    rope_theta: Positive | None = 5e6
    rotary_dim: Size | None = None
    num_local_experts: Size = Field(256, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 8
    scoring_func: Literal["sigmoid"] = "sigmoid"


@family(MiniMaxM2, "minimax_m2", "MiniMaxM2ForCausalLM")
def minimax_m2(model: Model, config: MiniMaxM2) -> None:
    count, hidden = config.num_local_experts, config.hidden_size
    if config.rotary_dim and not config.partial_rotary_factor:
        config = config.model_copy(update={"partial_rotary_factor": config.rotary_dim / config.head_size})
    decoder.begin(model, "minimax-m2", config)
    add_rope(model, rope_of(config), config.head_size, Runs.PARTIAL)
    experts.add_expert_keys(model, count, config.num_experts_per_tok, config.intermediate_size)
    model.set({"expert_gating_func": int(Gating.SIGMOID)})
    decoder.frame(model, config, can_tie=False)
    for layer in model.layers(config.num_hidden_layers):
        decoder.layer_norms(layer, hidden)
        decoder.attention(layer, config)
        decoder.qk_norms(layer, config.q_size, config.kv_size)
        block = layer.at("mlp" if layer.has("mlp.") else "block_sparse_moe")
        experts.router(block, count, hidden)
        experts.balancing_bias(block, count)
        experts.routed_experts(block, count, hidden, config.intermediate_size)
