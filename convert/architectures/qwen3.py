"""Qwen3, dense and MoE."""

from collections.abc import Iterator

from pydantic import AliasChoices, Field

from ..model import decoder
from ..model.builder import Model, Role, Scope
from ..model.config import Flag, Layers, Size
from ..model.experts import add_expert_keys, routed_experts
from ..model.family import family
from .qwen2 import Qwen2, begin_qwen


class Qwen3(Qwen2):
    head_dim: Size | None = 128


class Qwen3Moe(Qwen2):
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Layers = 24
    num_key_value_heads: Size | None = 4
    moe_intermediate_size: Size = 768
    num_experts: Size = Field(128, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: Size = 8
    norm_topk_prob: Flag = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None


def _layers(model: Model, config: Qwen2) -> Iterator[Scope]:
    model.require(not config.attention_bias, "attention_bias")
    for layer in model.layers(config.num_hidden_layers):
        decoder.layer_norms(layer, config.hidden_size)
        decoder.attention(layer, config)
        for letter in "qk":
            layer.norm(f"attn_{letter}_norm", f"self_attn.{letter}_norm", config.head_size)
        yield layer.at("mlp")


@family(Qwen3, "qwen3", "Qwen3ForCausalLM")
def qwen3(model: Model, config: Qwen3) -> None:
    begin_qwen(model, "qwen3", config)
    for mlp in _layers(model, config):
        decoder.gated_mlp(mlp, config.hidden_size, config.intermediate_size)


@family(Qwen3Moe, "qwen3_moe", "Qwen3MoeForCausalLM")
def qwen3_moe(model: Model, config: Qwen3Moe) -> None:
    begin_qwen(model, "qwen3moe", config)
    model.require(config.norm_topk_prob, "expert weights that are not normalized (norm_topk_prob)")
    model.require(config.decoder_sparse_step == 1 and not config.mlp_only_layers, "layers with no experts")
    add_expert_keys(model, config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    for mlp in _layers(model, config):
        mlp.linear("ffn_gate_inp", "gate", config.num_experts, config.hidden_size, role=Role.FLOAT)
        routed_experts(mlp, config.num_experts, config.hidden_size, config.moe_intermediate_size)
