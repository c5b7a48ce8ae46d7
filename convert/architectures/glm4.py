"""GLM-4, dense and MoE (GLM-4.5 and later)."""

from gguf import ExpertGatingFuncType
from pydantic import Field

from ..checkpoint.fields import Count, Flag, Layers, Length, Positive, Size
from ..mapping.blocks import attention, embeddings, experts, feed_forward, hyperparameters, mtp, norms
from ..mapping.blocks.experts import EXPERT_COUNT, GroupedExperts
from ..mapping.blocks.rope import RopeSupport, add_rope, rope_of
from ..mapping.builder import Model, Role
from ..mapping.config import Decoder
from ..mapping.family import family


class Glm4(Decoder):
    """The keys and defaults of transformers' `Glm4Config`."""

    vocab_size: Size = 151552
    intermediate_size: Size = 13696
    num_hidden_layers: Layers = 40
    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 128
    max_position_embeddings: Length = 131072
    rms_norm_eps: Positive = 1.5625e-7
    partial_rotary_factor: Positive | None = 0.5
    attention_bias: Flag = True


class Glm4Moe(GroupedExperts):
    """The keys and defaults of transformers' `Glm4MoeConfig`."""

    vocab_size: Size = 151552
    intermediate_size: Size = 10944
    num_hidden_layers: Layers = 46
    num_attention_heads: Size = 96
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Length = 131072
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Positive | None = 0.5
    use_qk_norm: Flag = False
    n_routed_experts: Size = Field(128, validation_alias=EXPERT_COUNT)
    moe_intermediate_size: Size = 1408
    first_k_dense_replace: Count = 1
    num_nextn_predict_layers: Count = 1


@family(Glm4, "glm4", "Glm4ForCausalLM")
def glm4(model: Model, config: Glm4) -> None:
    """Map a dense GLM-4, which has a norm before and after each block."""
    hyperparameters.set_architecture(model, "glm4", config)
    add_rope(model, rope_of(config), config.head_size, RopeSupport.PARTIAL)
    embeddings.add_with_head_and_norm(model, config)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, config.hidden_size)
        layer.norm("post_attention_norm", "post_self_attn_layernorm", config.hidden_size)
        layer.norm("post_ffw_norm", "post_mlp_layernorm", config.hidden_size)
        attention.add_projections(layer, config, bias=config.attention_bias)
        feed_forward.add_fused(layer.at("mlp"), config.hidden_size, config.intermediate_size)


@family(Glm4Moe, "glm4_moe", "Glm4MoeForCausalLM")
def glm4_moe(model: Model, config: Glm4Moe) -> None:
    """Map a GLM with DeepSeek's routing, and any MTP layers."""
    count, hidden = config.num_hidden_layers, config.hidden_size
    hyperparameters.set_architecture(model, "glm4moe", config)
    add_rope(model, rope_of(config), config.head_size, RopeSupport.PARTIAL)
    experts.set_grouped_routing(model, config, ExpertGatingFuncType.SIGMOID)
    model.set({"leading_dense_block_count": config.first_k_dense_replace})
    embeddings.add_with_head_and_norm(model, config)
    mtp_layers = mtp.layers_after(model, count)
    mtp.set_layer_count(model, count, config.num_nextn_predict_layers, len(mtp_layers))
    for layer in [*model.layers(count), *mtp_layers]:
        norms.add_pre_norms(layer, hidden, "post_attention_norm")
        attention.add_projections(layer, config, bias=config.attention_bias)
        if config.use_qk_norm:
            attention.add_qk_norms(layer, config.head_size, config.head_size)
        experts.add_dense_or_grouped(layer, config, config.first_k_dense_replace, ExpertGatingFuncType.SIGMOID)
    for layer in mtp_layers:
        mtp.add_input_projection(layer, hidden)
        layer.norm("nextn.shared_head_norm", "shared_head.norm", hidden)
        if layer.has("embed_tokens."):
            layer.linear("nextn.embed_tokens", "embed_tokens", config.vocab_size, hidden, role=Role.EMBEDDING)
        if layer.has("shared_head.head."):
            layer.linear("nextn.shared_head_head", "shared_head.head", config.vocab_size, hidden)
