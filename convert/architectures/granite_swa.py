"""Granite with sliding windows and attention sinks."""

from ..checkpoint.fields import Flag, Layers, Length, Positive, Size
from ..mapping.blocks import feed_forward
from ..mapping.blocks.granite_swa import GraniteSwaBase, granite_swa_layers
from ..mapping.builder import Model
from ..mapping.family import family


class GraniteSwa(GraniteSwaBase):
    """The keys and defaults of transformers' `GraniteSWAConfig`."""

    vocab_size: Size = 100352
    hidden_size: Size = 2560
    intermediate_size: Size = 8192
    num_hidden_layers: Layers = 24
    num_attention_heads: Size = 20
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Length = 8192
    rms_norm_eps: Positive = 1e-5
    tie_word_embeddings: Flag = True


@family(GraniteSwa, "granite_swa", "GraniteSWAForCausalLM")
def granite_swa(model: Model, config: GraniteSwa) -> None:
    """Map a dense Granite with sliding windows."""
    for layer in granite_swa_layers(model, config):
        feed_forward.add_gated(layer.at("mlp"), config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
