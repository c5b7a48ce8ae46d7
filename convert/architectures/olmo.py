"""OLMo 2 and 3. The norms come after each block, and OLMo 3 adds sliding layers."""

from ..checkpoint.fields import Length, Positive, Size
from ..mapping.blocks import decoder
from ..mapping.blocks.rope import add_rope, rope_of
from ..mapping.builder import Model
from ..mapping.config import Decoder
from ..mapping.family import family


class Olmo2(Decoder):
    vocab_size: Size = 50304
    intermediate_size: Size = 11008
    max_position_embeddings: Length = 2048
    rms_norm_eps: Positive = 1e-5


class Olmo3(Olmo2):
    rope_theta: Positive | None = 5e5
    sliding_window: Length = 4096


@family(Olmo2, "olmo2", "Olmo2ForCausalLM")
def olmo2(model: Model, config: Olmo2) -> None:
    decoder.begin(model, "olmo2", config)
    decoder.require_full_heads(model, config)
    model.require(not config.attention_bias, "attention_bias")
    add_rope(model, rope_of(config), config.head_size)
    decoder.frame(model, config, can_tie=False)
    for layer in model.layers(config.num_hidden_layers):
        decoder.attention(layer, config)
        decoder.qk_norms(layer, config.q_size, config.kv_size)
        decoder.gated_mlp(layer.at("mlp"), config.hidden_size, config.intermediate_size)
        layer.norm("post_attention_norm", "post_attention_layernorm", config.hidden_size)
        layer.norm("post_ffw_norm", "post_feedforward_layernorm", config.hidden_size)


@family(Olmo3, "olmo3", "Olmo3ForCausalLM")
def olmo3(model: Model, config: Olmo3) -> None:
    olmo2(model, config)
    theta = rope_of(config).rope_theta
    sliding = rope_of(config, sliding_theta=theta)
    model.require((sliding.rope_type, sliding.rope_theta) == ("default", theta), "another RoPE in sliding layers")
    decoder.add_window(model, config.sliding_window, config.layers_of("sliding_attention", 4))
