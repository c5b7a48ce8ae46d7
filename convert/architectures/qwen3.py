"""Qwen3, dense and MoE."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from ..checkpoint.fields import Size
from ..mapping.blocks import attention, feed_forward, norms
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.blocks.qwen import Qwen2, QwenMoe, add_qwen_experts, begin_qwen, set_qwen_experts
from ..mapping.builder import Model, Scope
from ..mapping.family import family


class Qwen3(Qwen2):
    """The keys and defaults of transformers' `Qwen3Config`."""

    head_dim: Size | None = 128


class Qwen3Moe(QwenMoe):
    """The keys and defaults of transformers' `Qwen3MoeConfig`."""

    assumed_values = {"qkv_bias": False, "use_qk_norm": True}

    intermediate_size: Size = 6144
    num_key_value_heads: Size | None = 4
    moe_intermediate_size: Size = 768
    shared_expert_intermediate_size: Literal[0] = 0
    num_experts: Size = Field(128, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 8


@family(Qwen3, "qwen3", "Qwen3ForCausalLM")
def qwen3(model: Model, config: Qwen3) -> None:
    """Map a dense Qwen3, which norms Q and K."""
    begin_qwen(model, "qwen3", config)
    for layer in _layers(model, config):
        feed_forward.add_gated(layer.at("mlp"), config.hidden_size, config.intermediate_size)


@family(Qwen3Moe, "qwen3_moe", "Qwen3MoeForCausalLM")
def qwen3_moe(model: Model, config: Qwen3Moe) -> None:
    """Map a Qwen3 with routed experts in every layer."""
    begin_qwen(model, "qwen3moe", config)
    set_qwen_experts(model, config, normalizes=True)
    for layer in _layers(model, config):
        add_qwen_experts(layer.at("mlp"), config)


def _layers(model: Model, config: Qwen2) -> Iterator[Scope]:
    """Map each layer's norms and attention, and yield it so that the caller can map its feed-forward block."""
    model.require(not config.attention_bias, "attention_bias")
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, config.hidden_size)
        attention.add_projections(layer, config)
        attention.add_qk_norms(layer, config.head_size, config.head_size)
        yield layer
