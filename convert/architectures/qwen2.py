"""Qwen2 and Qwen2.5, dense and MoE."""

from pydantic import Field

from ..checkpoint.fields import Flag, Size
from ..mapping.blocks import attention, feed_forward, norms
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.blocks.qwen import Qwen2, QwenMoe, add_qwen_experts, begin_qwen, set_qwen_experts
from ..mapping.builder import Model
from ..mapping.family import family


class Qwen2Moe(QwenMoe):
    """The keys and defaults of transformers' `Qwen2MoeConfig`."""

    intermediate_size: Size = 5632
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 16
    moe_intermediate_size: Size = 1408
    shared_expert_intermediate_size: Size = 5632
    num_experts: Size = Field(60, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 4
    qkv_bias: Flag = True


@family(Qwen2, "qwen2", "Qwen2ForCausalLM")
def qwen2(model: Model, config: Qwen2) -> None:
    """Map a dense Qwen2, which has biases on Q, K and V."""
    begin_qwen(model, "qwen2", config)
    attention.require_full_heads(model, config)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, config.hidden_size)
        attention.add_projections(layer, config, bias=True)
        feed_forward.add_gated(layer.at("mlp"), config.hidden_size, config.intermediate_size)


@family(Qwen2Moe, "qwen2_moe", "Qwen2MoeForCausalLM")
def qwen2_moe(model: Model, config: Qwen2Moe) -> None:
    """Map a Qwen2 with routed experts and a shared one in every layer."""
    begin_qwen(model, "qwen2moe", config, can_tie=False)
    attention.require_full_heads(model, config)
    set_qwen_experts(model, config, normalizes=False)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, config.hidden_size)
        attention.add_projections(layer, config, bias=config.qkv_bias)
        add_qwen_experts(layer.at("mlp"), config)
