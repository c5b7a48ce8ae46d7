"""Phi-3 and Phi-4. Their fused projections stay fused."""

from ..checkpoint.fields import Length, Positive, Size
from ..mapping.blocks import decoder
from ..mapping.blocks.rope import Runs, add_rope, rope_of
from ..mapping.builder import Model
from ..mapping.config import Decoder
from ..mapping.family import family


class Phi3(Decoder):
    vocab_size: Size = 32064
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    max_position_embeddings: Length = 4096
    original_max_position_embeddings: Length | None = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Length | None = None


@family(Phi3, "phi3", "Phi3ForCausalLM")
def phi3(model: Model, config: Phi3) -> None:
    hidden = config.hidden_size
    decoder.begin(model, "phi3", config)
    decoder.require_full_heads(model, config)
    decoder.limit_to_window(model, config, config.sliding_window)
    add_rope(model, rope_of(config), config.head_size, Runs.PARTIAL | Runs.LONG_ROPE)
    decoder.frame(model, config)
    for layer in model.layers(config.num_hidden_layers):
        decoder.layer_norms(layer, hidden)
        layer.linear("attn_qkv", "self_attn.qkv_proj", hidden + 2 * config.kv_size, hidden)
        layer.linear("attn_output", "self_attn.o_proj", hidden, hidden)
        decoder.cache_scales(layer.at("self_attn"))
        decoder.fused_mlp(layer.at("mlp"), hidden, config.intermediate_size)
