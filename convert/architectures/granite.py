"""Granite, dense and MoE: a Llama with four multipliers."""

from pydantic import Field

from ..checkpoint.fields import Count, Positive, Size
from ..mapping.blocks import experts
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.builder import Model, Scope
from ..mapping.family import family
from .llama import Llama, dense_llama, llama_layers


class Granite(Llama):
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


class GraniteMoe(Granite):
    num_local_experts: Size = Field(8, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 2
    shared_intermediate_size: Count = 0


def _add_multipliers(model: Model, config: Granite) -> None:
    model.set(
        {
            "embedding_scale": config.embedding_multiplier,
            "residual_scale": config.residual_multiplier,
            "attention.scale": config.attention_multiplier,
            "logit_scale": config.logits_scaling,
        }
    )


@family(Granite, "granite", "GraniteForCausalLM")
def granite(model: Model, config: Granite) -> None:
    dense_llama(model, "granite", config)
    _add_multipliers(model, config)


@family(GraniteMoe, "granitemoe", "GraniteMoeForCausalLM")
@family(GraniteMoe, "granitemoeshared", "GraniteMoeSharedForCausalLM")
def granite_moe(model: Model, config: GraniteMoe) -> None:
    count, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size
    for layer in llama_layers(model, "granitemoe", config):
        block = layer.at("block_sparse_moe")
        experts.router(block, count, hidden, "router" if block.has("router.weight") else "router.layer")
        if block.has("experts."):
            experts.routed_experts(block, count, hidden, width)
        else:
            _fused_projections(block, (count,), hidden, width, "_exps")
        if config.shared_intermediate_size:
            _fused_projections(layer.at("shared_mlp"), (), hidden, config.shared_intermediate_size, "_shexp")
    _add_multipliers(model, config)
    experts.add_expert_keys(model, count, config.num_experts_per_tok, None)
    model.set({"expert_shared_feed_forward_length": config.shared_intermediate_size or None})


def _fused_projections(block: Scope, outer: tuple[int, ...], hidden: int, width: int, suffix: str) -> None:
    gate, up = experts.halves(block.read("input_linear.weight", *outer, 2 * width, hidden))
    experts.put_projections(block, gate, up, block.read("output_linear.weight", *outer, hidden, width), suffix)
