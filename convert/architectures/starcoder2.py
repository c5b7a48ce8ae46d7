"""StarCoder2."""

from pydantic import Field

from ..checkpoint.fields import Flag, Layers, Length, Positive, Size
from ..mapping.blocks import attention, embeddings, feed_forward, hyperparameters, norms
from ..mapping.blocks.rope import add_rope, rope_of
from ..mapping.builder import Model
from ..mapping.config import Decoder
from ..mapping.family import family


class StarCoder2(Decoder):
    """The keys and defaults of transformers' `Starcoder2Config`."""

    harmless_keys = {
        "activation_function",
        "layer_norm_epsilon",
        "attention_softmax_in_fp32",
        "scale_attention_softmax_in_fp32",
    }
    assumed_values = {"mlp_type": "default", "norm_type": "layer_norm", "scale_attn_weights": True}

    vocab_size: Size = 49152
    hidden_size: Size = 3072
    intermediate_size: Size = 12288
    num_hidden_layers: Layers = 30
    num_attention_heads: Size = 24
    num_key_value_heads: Size | None = 2
    max_position_embeddings: Length = 4096
    hidden_act: str = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = Field(1e-5, validation_alias="norm_epsilon")
    tie_word_embeddings: Flag = True
    use_bias: Flag = True
    sliding_window: Length | None = None


@family(StarCoder2, "starcoder2", "Starcoder2ForCausalLM")
def starcoder2(model: Model, config: StarCoder2) -> None:
    """Map a StarCoder2, which has LayerNorm, biases throughout, and no gate in its feed-forward block."""
    hidden = config.hidden_size
    hyperparameters.set_architecture(model, "starcoder2", config, hyperparameters.GELU, rms=False)
    attention.require_full_heads(model, config)
    model.require(config.use_bias, "no biases")
    attention.limit_context_to_window(model, config, config.sliding_window)
    add_rope(model, rope_of(config), config.head_size)
    embeddings.add_with_head(model, config)
    model.root.norm("output_norm", "norm", hidden, bias=True)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, hidden, bias=True)
        attention.add_projections(layer, config, bias=True, out_bias=True)
        feed_forward.add_ungated(layer.at("mlp"), "c_fc", "c_proj", hidden, config.intermediate_size, bias=True)
