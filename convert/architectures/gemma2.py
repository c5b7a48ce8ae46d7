"""Gemma 2."""

from ..checkpoint.fields import Length, Positive, Size
from ..mapping.blocks.gemma import Gemma, begin_gemma, correct_query_scale, drop_tied_head, gemma_layers
from ..mapping.blocks.rope import add_rope, rope_of
from ..mapping.builder import Model
from ..mapping.family import family


class Gemma2(Gemma):
    """The keys and defaults of transformers' `Gemma2Config`."""

    harmless_keys = {"sliding_window_size"}

    vocab_size: Size = 256000
    max_position_embeddings: Length = 8192
    query_pre_attn_scalar: Positive = 256
    final_logit_softcapping: Positive | None = 30.0
    attn_logit_softcapping: Positive | None = 50.0


@family(Gemma2, "gemma2", "Gemma2ForCausalLM")
def gemma2(model: Model, config: Gemma2) -> None:
    """Map a Gemma 2, which caps its logits and slides in every other layer."""
    model.norms_start_at_zero = True
    begin_gemma(model, "gemma2", config, config.layers_of("sliding_attention", 2))
    add_rope(model, rope_of(config), config.head_size)
    model.require(config.attn_logit_softcapping and config.final_logit_softcapping, "no soft cap on logits")
    model.set({"attn_logit_softcapping": config.attn_logit_softcapping})
    drop_tied_head(model, config)
    for layer in gemma_layers(model, config):
        correct_query_scale(layer, "attn_q.weight", config, config.query_pre_attn_scalar, layers_of_27b=46)
