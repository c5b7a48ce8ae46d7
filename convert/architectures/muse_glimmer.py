"""The text model of Muse Glimmer."""

from ..checkpoint.fields import Layers, Length, Positive, Size
from ..mapping.blocks import feed_forward
from ..mapping.blocks.muse import Muse, muse_layers, scale_and_cap
from ..mapping.builder import Model
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers


class MuseGlimmer(Muse):
    """The keys and defaults of transformers' `MuseGlimmerTextConfig`."""

    in_transformers = InTransformers(stack_class="MuseGlimmerTextModel", finish_logits=scale_and_cap)

    hidden_size: Size = 6656
    intermediate_size: Size = 19968
    num_hidden_layers: Layers = 52
    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 128
    max_position_embeddings: Length = 131072
    qk_scale_factor: Positive = 3.87
    output_multiplier: Positive = 0.19611613513818404


@family(MuseGlimmer, "muse_glimmer_text", "MuseGlimmerForConditionalGeneration")
def muse_glimmer(model: Model, config: MuseGlimmer) -> None:
    """Map a dense model with gated attention, and a norm before and after each block."""
    for layer in muse_layers(model, "muse-glimmer", config):
        layer.norm("post_attention_norm", "post_attention_layernorm", config.hidden_size)
        layer.norm("post_ffw_norm", "post_feedforward_layernorm", config.hidden_size)
        feed_forward.add_gated(layer.at("mlp"), config.hidden_size, config.intermediate_size)
    model.require(config.post_norm_eps == 1e-8, f"post_norm_eps {config.post_norm_eps}")
