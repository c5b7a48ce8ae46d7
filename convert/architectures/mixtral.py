"""Mixtral, which llama.cpp runs as a Llama."""

from pydantic import Field

from ..checkpoint.fields import Length, Positive, Size
from ..mapping.blocks import attention, experts
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.blocks.llama import Mistral, llama_layers
from ..mapping.builder import Model
from ..mapping.family import family


class Mixtral(Mistral):
    """The keys and defaults of transformers' `MixtralConfig`."""

    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive | None = 1e6
    sliding_window: Length | None = None
    num_local_experts: Size = Field(8, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 2


@family(Mixtral, "mixtral", "MixtralForCausalLM")
def mixtral(model: Model, config: Mixtral) -> None:
    """Map a Mixtral: a Mistral with experts in every layer."""
    for layer in llama_layers(model, "llama", config):
        block = experts.sparse_moe_block(layer)
        experts.add_router(block, config.num_local_experts, config.hidden_size)
        experts.add_routed(block, config.num_local_experts, config.hidden_size, config.intermediate_size)
    experts.set_counts(model, config.num_local_experts, config.num_experts_per_tok, None)
    attention.limit_context_to_window(model, config, config.sliding_window)
