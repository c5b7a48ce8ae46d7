"""Qwen2 and Qwen2.5, dense and MoE."""

from typing import Annotated

from pydantic import Field

from ..checkpoint.fields import Count, Flag, Layers, Length, Size
from ..mapping.blocks import decoder, experts
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.blocks.rope import Runs, add_rope, rope_of
from ..mapping.builder import Model, Role, Scope
from ..mapping.config import Decoder
from ..mapping.family import family


class Qwen2(Decoder):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Length = 32768
    use_sliding_window: Flag = False
    sliding_window: Annotated[int, Field(ge=0, lt=1 << 32)] | None = 4096
    max_window_layers: Count = 28

    @property
    def window(self) -> int | None:
        """The sliding window, if any layer has one."""
        by_depth = self.max_window_layers < self.num_hidden_layers
        slides = by_depth if self.layer_types is None else "sliding_attention" in self.layer_types
        return self.sliding_window if self.use_sliding_window and slides else None


class QwenMoe(Qwen2):
    """What the MoE models of every Qwen generation share."""

    hidden_size: Size = 2048
    num_hidden_layers: Layers = 24
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Count = 0
    num_experts: Size = Field(validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size
    norm_topk_prob: Flag = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None


class Qwen2Moe(QwenMoe):
    intermediate_size: Size = 5632
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 16
    moe_intermediate_size: Size = 1408
    shared_expert_intermediate_size: Size = 5632
    num_experts: Size = Field(60, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 4
    qkv_bias: Flag = True


def begin_qwen(model: Model, architecture: str, config: Qwen2, runs: Runs = Runs.PLAIN) -> None:
    decoder.begin(model, architecture, config)
    decoder.limit_to_window(model, config, config.window)
    add_rope(model, rope_of(config), config.head_size, runs)
    decoder.frame(model, config, can_tie=architecture != "qwen2moe")


def add_moe_keys(model: Model, config: QwenMoe, *, normalizes: bool) -> None:
    model.require(config.norm_topk_prob == normalizes, f"norm_topk_prob {str(config.norm_topk_prob).lower()}")
    model.require(config.decoder_sparse_step == 1 and not config.mlp_only_layers, "layers with no experts")
    experts.add_expert_keys(model, config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    model.set({"expert_shared_feed_forward_length": config.shared_expert_intermediate_size or None})


def moe_block(block: Scope, config: QwenMoe) -> None:
    experts.router(block, config.num_experts, config.hidden_size)
    experts.routed_experts(block, config.num_experts, config.hidden_size, config.moe_intermediate_size)
    if width := config.shared_expert_intermediate_size:
        decoder.gated_mlp(block.at("shared_expert"), config.hidden_size, width, suffix="_shexp")
        block.linear("ffn_gate_inp_shexp", "shared_expert_gate", 1, config.hidden_size, role=Role.FLOAT)


@family(Qwen2, "qwen2", "Qwen2ForCausalLM")
def qwen2(model: Model, config: Qwen2) -> None:
    begin_qwen(model, "qwen2", config)
    decoder.require_full_heads(model, config)
    for layer in model.layers(config.num_hidden_layers):
        decoder.layer_norms(layer, config.hidden_size)
        decoder.attention(layer, config, bias=True)
        decoder.gated_mlp(layer.at("mlp"), config.hidden_size, config.intermediate_size)


@family(Qwen2Moe, "qwen2_moe", "Qwen2MoeForCausalLM")
def qwen2_moe(model: Model, config: Qwen2Moe) -> None:
    begin_qwen(model, "qwen2moe", config)
    decoder.require_full_heads(model, config)
    add_moe_keys(model, config, normalizes=False)
    for layer in model.layers(config.num_hidden_layers):
        decoder.layer_norms(layer, config.hidden_size)
        decoder.attention(layer, config, bias=config.qkv_bias)
        moe_block(layer.at("mlp"), config)
