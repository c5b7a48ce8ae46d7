"""Llama, and Mistral, which differs only in its defaults and its sliding window."""

from ..model import decoder
from ..model.builder import Model
from ..model.config import Decoder, Flag, Length, Size
from ..model.family import family
from ..model.rope import add_rope, rope_of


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


@family(Llama, "llama", "LlamaForCausalLM")
def llama(model: Model, config: Llama) -> None:
    decoder.begin(model, "llama", config)
    add_rope(model, rope_of(config), config.head_size, tables=True)
    decoder.embedding_and_head(model, config)
    model.root.norm("output_norm", "norm", config.hidden_size)
    for layer in model.layers(config.num_hidden_layers):
        decoder.layer_norms(layer, config.hidden_size)
        decoder.attention(layer, config, paired=True, bias=config.attention_bias, out_bias=config.attention_bias)
        decoder.gated_mlp(layer.at("mlp"), config.hidden_size, config.intermediate_size, bias=config.mlp_bias)


@family(Mistral, "mistral", "MistralForCausalLM")
def mistral(model: Model, config: Mistral) -> None:
    llama(model, config)
    decoder.limit_to_window(model, config, config.sliding_window)
