"""OLMo 2 and 3."""

from ..checkpoint.fields import Length, Positive, Size
from ..mapping.blocks import attention, embeddings, feed_forward, hyperparameters
from ..mapping.blocks.rope import add_rope, rope_of
from ..mapping.builder import Model
from ..mapping.config import Decoder
from ..mapping.family import family


class Olmo2(Decoder):
    """The keys and defaults of transformers' `Olmo2Config`."""

    vocab_size: Size = 50304
    intermediate_size: Size = 11008
    max_position_embeddings: Length = 2048
    rms_norm_eps: Positive = 1e-5


class Olmo3(Olmo2):
    """The keys and defaults of transformers' `Olmo3Config`."""

    rope_theta: Positive | None = 5e5
    sliding_window: Length = 4096


@family(Olmo2, "olmo2", "Olmo2ForCausalLM")
def olmo2(model: Model, config: Olmo2) -> None:
    """Map an OLMo 2, whose norms come after each block."""
    hyperparameters.set_architecture(model, "olmo2", config)
    attention.require_full_heads(model, config)
    model.require(not config.attention_bias, "attention_bias")
    add_rope(model, rope_of(config), config.head_size)
    embeddings.add_with_head_and_norm(model, config, can_tie=False)
    for layer in model.layers(config.num_hidden_layers):
        attention.add_projections(layer, config)
        attention.add_qk_norms(layer, config.q_size, config.kv_size)
        feed_forward.add_gated(layer.at("mlp"), config.hidden_size, config.intermediate_size)
        layer.norm("post_attention_norm", "post_attention_layernorm", config.hidden_size)
        layer.norm("post_ffw_norm", "post_feedforward_layernorm", config.hidden_size)


@family(Olmo3, "olmo3", "Olmo3ForCausalLM")
def olmo3(model: Model, config: Olmo3) -> None:
    """Map an OLMo 3: an OLMo 2 with sliding layers."""
    olmo2(model, config)
    theta = rope_of(config).rope_theta
    sliding = rope_of(config, sliding_theta=theta)
    model.require((sliding.rope_type, sliding.rope_theta) == ("default", theta), "another RoPE in sliding layers")
    attention.set_sliding_window(model, config.sliding_window, config.layers_of("sliding_attention", 4))
