"""Jais 2."""

from pydantic import Field

from ..checkpoint.fields import Flag, Length, Positive, Size
from ..mapping.blocks import attention, embeddings, feed_forward, hyperparameters, norms
from ..mapping.blocks.rope import add_rope, rope_of
from ..mapping.builder import Model
from ..mapping.config import Decoder
from ..mapping.family import family


class Jais2(Decoder):
    """The keys and defaults of transformers' `Jais2Config`."""

    assumed_values = {"mlp_bias": True}

    vocab_size: Size = 150272
    hidden_size: Size = 3328
    intermediate_size: Size = 26624
    num_attention_heads: Size = 26
    max_position_embeddings: Length = 8192
    hidden_act: str = "relu2"
    rms_norm_eps: Positive = Field(1e-5, validation_alias="layer_norm_eps")
    attention_bias: Flag = True


@family(Jais2, "jais2", "Jais2ForCausalLM")
def jais2(model: Model, config: Jais2) -> None:
    """Map a Jais 2, which has LayerNorm, biases throughout, and a squared ReLU with no gate."""
    hidden = config.hidden_size
    hyperparameters.set_architecture(model, "jais2", config, hyperparameters.SQUARED_RELU, rms=False)
    model.require(config.attention_bias, "attention without biases")
    add_rope(model, rope_of(config), config.head_size)
    embeddings.add_with_head(model, config)
    model.root.norm("output_norm", "norm", hidden, bias=True)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, hidden, bias=True)
        attention.add_projections(layer, config, bias=True, out_bias=True)
        feed_forward.add_ungated(layer.at("mlp"), "up_proj", "down_proj", hidden, config.intermediate_size, bias=True)
