"""MiniCPM3."""

from typing import Self

from pydantic import model_validator

from ..checkpoint.fields import Flag, Layers, Length, Positive, Size
from ..mapping.blocks import embeddings, feed_forward, hyperparameters, latent_attention, norms
from ..mapping.blocks.rope import RopeSupport, add_rope, rope_of
from ..mapping.builder import Model
from ..mapping.family import family


class MiniCpm3(latent_attention.LatentAttention):
    """The keys and defaults of transformers' `MiniCPM3Config`."""

    harmless_keys = {"qk_head_dim"}
    # llama.cpp has the three scales of the published model built in.
    assumed_values = {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256, "mlp_bias": False}

    vocab_size: Size = 73448
    tie_word_embeddings: Flag = True
    hidden_size: Size = 2560
    intermediate_size: Size = 6400
    num_hidden_layers: Layers = 62
    num_attention_heads: Size = 40
    max_position_embeddings: Length = 32768
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Size | None = 768
    kv_lora_rank: Size = 256
    qk_nope_head_dim: Size = 64
    qk_rope_head_dim: Size = 32

    @model_validator(mode="after")
    def _fill_in_value_size(self) -> Self:
        if "v_head_dim" not in self.model_fields_set:
            self.v_head_dim = self.hidden_size // self.num_attention_heads
        return self


@family(MiniCpm3, "minicpm3", "MiniCPM3ForCausalLM")
def minicpm3(model: Model, config: MiniCpm3) -> None:
    """Map a dense model with latent attention, of which llama.cpp caches whole keys and values."""
    rope = rope_of(config)
    hyperparameters.set_architecture(model, "minicpm3", config)
    model.require(config.q_lora_rank and not config.attention_bias, "attention_bias, or no q_lora_rank")
    model.require(not rope.mscale_all_dim, "RoPE with an mscale_all_dim")
    add_rope(model, rope, config.qk_rope_head_dim, RopeSupport.LONG_ROPE)
    model.set(
        {
            "attention.q_lora_rank": config.q_lora_rank,
            "attention.kv_lora_rank": config.kv_lora_rank,
            "attention.head_count_kv": config.num_attention_heads,
            "attention.key_length": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length": config.v_head_dim,
        }
    )
    embeddings.add_with_head_and_norm(model, config)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, config.hidden_size)
        latent_attention.add_projections(layer.at("self_attn"), config, splits_kv_b=False)
        feed_forward.add_gated(layer.at("mlp"), config.hidden_size, config.intermediate_size)
