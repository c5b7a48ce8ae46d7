"""Qwen3, dense and MoE."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from ..checkpoint.fields import Size
from ..mapping.blocks import decoder
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.builder import Model, Scope
from ..mapping.family import family
from .qwen2 import Qwen2, QwenMoe, add_moe_keys, begin_qwen, moe_block


class Qwen3(Qwen2):
    head_dim: Size | None = 128


class Qwen3Moe(QwenMoe):
    intermediate_size: Size = 6144
    num_key_value_heads: Size | None = 4
    moe_intermediate_size: Size = 768
    shared_expert_intermediate_size: Literal[0] = 0
    num_experts: Size = Field(128, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 8


def _layers(model: Model, config: Qwen2) -> Iterator[Scope]:
    model.require(not config.attention_bias, "attention_bias")
    for layer in model.layers(config.num_hidden_layers):
        decoder.layer_norms(layer, config.hidden_size)
        decoder.attention(layer, config)
        decoder.qk_norms(layer, config.head_size, config.head_size)
        yield layer.at("mlp")


@family(Qwen3, "qwen3", "Qwen3ForCausalLM")
def qwen3(model: Model, config: Qwen3) -> None:
    begin_qwen(model, "qwen3", config)
    for mlp in _layers(model, config):
        decoder.gated_mlp(mlp, config.hidden_size, config.intermediate_size)


@family(Qwen3Moe, "qwen3_moe", "Qwen3MoeForCausalLM")
def qwen3_moe(model: Model, config: Qwen3Moe) -> None:
    begin_qwen(model, "qwen3moe", config)
    add_moe_keys(model, config, normalizes=True)
    for mlp in _layers(model, config):
        moe_block(mlp, config)
