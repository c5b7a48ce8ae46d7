"""Nemotron-4 and Minitron."""

from pydantic import Field

from ..checkpoint.fields import Flag, Length, Positive, Size
from ..mapping.blocks import attention, embeddings, feed_forward, hyperparameters, norms
from ..mapping.blocks.rope import RopeSupport, add_rope, rope_of
from ..mapping.builder import Model
from ..mapping.config import Decoder
from ..mapping.family import family


class Nemotron(Decoder):
    """The keys and defaults of transformers' `NemotronConfig`."""

    harmless_keys = {"kv_channels"}

    vocab_size: Size = 256000
    hidden_size: Size = 6144
    intermediate_size: Size = 24576
    num_attention_heads: Size = 48
    max_position_embeddings: Length = 4096
    hidden_act: str = "relu2"
    rms_norm_eps: Positive = Field(1e-5, validation_alias="norm_eps")
    partial_rotary_factor: Positive | None = 0.5
    mlp_bias: Flag = False


@family(Nemotron, "nemotron", "NemotronForCausalLM")
def nemotron(model: Model, config: Nemotron) -> None:
    """Map a Nemotron, which has a squared ReLU with no gate, and stores each norm's weight minus one."""
    hidden, width = config.hidden_size, config.intermediate_size
    hyperparameters.set_architecture(model, "nemotron", config, hyperparameters.SQUARED_RELU, rms=False)
    model.norms_start_at_zero = True
    add_rope(model, rope_of(config), config.head_size, RopeSupport.PARTIAL)
    embeddings.add_with_head(model, config, can_tie=False)
    model.root.norm("output_norm", "norm", hidden, bias=True)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, hidden, bias=True)
        attention.add_projections(layer, config, bias=config.attention_bias, out_bias=config.attention_bias)
        feed_forward.add_ungated(layer.at("mlp"), "up_proj", "down_proj", hidden, width, bias=config.mlp_bias)
