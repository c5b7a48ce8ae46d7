"""Youtu-LLM, and the text model of Youtu-VL."""

from ..checkpoint.fields import Flag, Length, Size
from ..mapping.blocks import embeddings, feed_forward, hyperparameters, latent_attention, norms
from ..mapping.blocks.rope import rope_of
from ..mapping.builder import Model
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers


class Youtu(latent_attention.LatentAttention):
    """The keys and defaults of transformers' `YoutuConfig`."""

    harmless_keys = {"qk_head_dim", "embedding_initializer_range"}
    assumed_values = {"mlp_bias": False, "rope_interleave": True}
    other_parts = r"(siglip2|merger)\."
    in_transformers = InTransformers(model_type="youtu")

    vocab_size: Size = 128256
    tie_word_embeddings: Flag = True
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_attention_heads: Size = 16
    max_position_embeddings: Length = 131072


@family(Youtu, "youtu", "YoutuForCausalLM", "YoutuVLForConditionalGeneration")
def youtu(model: Model, config: Youtu) -> None:
    """Map a DeepSeek in which every layer is dense."""
    hyperparameters.set_architecture(model, "deepseek2", config)
    model.require(not config.attention_bias, "attention_bias")
    latent_attention.require_no_lite_size(model, config)
    latent_attention.set_rope(model, rope_of(config), config.qk_rope_head_dim)
    latent_attention.set_sizes(model, config)
    model.set(
        {
            "leading_dense_block_count": config.num_hidden_layers,
            # llama.cpp needs these two even with no experts.
            "expert_feed_forward_length": config.intermediate_size,
            "expert_shared_count": 0,
        }
    )
    embeddings.add_with_head_and_norm(model, config)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, config.hidden_size)
        latent_attention.add_projections(layer.at("self_attn"), config)
        feed_forward.add_gated(layer.at("mlp"), config.hidden_size, config.intermediate_size)
