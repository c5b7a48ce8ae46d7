"""Llama, and the families that llama.cpp runs as Llama: Mistral and Mixtral."""

from collections.abc import Iterator

from pydantic import Field

from ..checkpoint.fields import Flag, Length, Positive, Size
from ..mapping.blocks import decoder, experts
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.blocks.rope import Runs, add_rope, rope_of
from ..mapping.builder import Model, Scope
from ..mapping.config import Decoder
from ..mapping.family import family


class Llama(Decoder):
    vocab_size: Size = 32000
    intermediate_size: Size = 11008
    max_position_embeddings: Length = 2048
    mlp_bias: Flag = False


class Mistral(Llama):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Length = 131072
    sliding_window: Length | None = 4096


class Mixtral(Mistral):
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive | None = 1e6
    sliding_window: Length | None = None
    num_local_experts: Size = Field(8, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 2


def llama_layers(model: Model, architecture: str, config: Llama, runs: Runs = Runs.TABLE) -> Iterator[Scope]:
    """Map all but the feed-forward block of each layer."""
    decoder.begin(model, architecture, config)
    add_rope(model, rope_of(config), config.head_size, runs)
    decoder.frame(model, config)
    for layer in model.layers(config.num_hidden_layers):
        decoder.layer_norms(layer, config.hidden_size)
        decoder.attention(layer, config, paired=True, bias=config.attention_bias, out_bias=config.attention_bias)
        yield layer


def dense_llama(model: Model, architecture: str, config: Llama, runs: Runs = Runs.TABLE) -> None:
    for layer in llama_layers(model, architecture, config, runs):
        decoder.gated_mlp(layer.at("mlp"), config.hidden_size, config.intermediate_size, bias=config.mlp_bias)


@family(Llama, "llama", "LlamaForCausalLM")
def llama(model: Model, config: Llama) -> None:
    dense_llama(model, "llama", config)


@family(Mistral, "mistral", "MistralForCausalLM")
def mistral(model: Model, config: Mistral) -> None:
    dense_llama(model, "llama", config)
    decoder.limit_to_window(model, config, config.sliding_window)


@family(Mixtral, "mixtral", "MixtralForCausalLM")
def mixtral(model: Model, config: Mixtral) -> None:
    for layer in llama_layers(model, "llama", config):
        block = layer.at("mlp" if layer.has("mlp.") else "block_sparse_moe")
        experts.router(block, config.num_local_experts, config.hidden_size)
        experts.routed_experts(block, config.num_local_experts, config.hidden_size, config.intermediate_size)
    experts.add_expert_keys(model, config.num_local_experts, config.num_experts_per_tok, None)
    decoder.limit_to_window(model, config, config.sliding_window)
