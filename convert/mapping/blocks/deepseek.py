"""The config and the layers of DeepSeek V2 and V3: latent attention, and routed experts beside shared ones."""

from typing import Literal

from gguf import ExpertGatingFuncType
from pydantic import Field

from ...checkpoint.fields import Count, Flag, Layers, Length, Positive, Size
from ..builder import Model
from . import embeddings, experts, hyperparameters, latent_attention, mtp, norms
from .experts import EXPERT_COUNT, GroupedExperts
from .latent_attention import LatentAttention
from .rope import rope_of


class DeepSeek(LatentAttention, GroupedExperts):
    """The keys that V2 and V3 share."""

    harmless_keys = {"qk_head_dim"}
    assumed_values = {"mlp_bias": False}

    first_k_dense_replace: Count
    moe_layer_freq: Literal[1] = 1
    rope_interleave: Flag = True
    num_nextn_predict_layers: Count = 0


class DeepSeekV3(DeepSeek):
    """The keys and defaults of transformers' `DeepseekV3Config`."""

    assumed_values = {"topk_method": "noaux_tc"}

    vocab_size: Size = 129280
    hidden_size: Size = 7168
    intermediate_size: Size = 18432
    num_hidden_layers: Layers = 61
    num_attention_heads: Size = 128
    max_position_embeddings: Length = 4096
    first_k_dense_replace: Count = 3
    n_routed_experts: Size = Field(256, validation_alias=EXPERT_COUNT)
    moe_intermediate_size: Size = 2048
    n_group: Count | None = 8
    topk_group: Count | None = 4
    routed_scaling_factor: Positive = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    num_nextn_predict_layers: Count = 1


def add_deepseek(model: Model, config: DeepSeek, gating: ExpertGatingFuncType) -> None:
    """Map a whole model as llama.cpp's `deepseek2`, without its MTP layers."""
    count = config.num_hidden_layers
    hyperparameters.set_architecture(model, "deepseek2", config)
    model.require(not config.attention_bias and config.rope_interleave, "attention_bias, or no rope_interleave")
    model.require(config.n_shared_experts, "no shared expert")
    if config.q_lora_rank:  # llama.cpp takes a model of these sizes for a Lite, in which Q is one matrix
        is_lite = count in (26, 27) or (count, config.vocab_size) == (48, 128256)
        model.require(not is_lite, f"a q_lora_rank in {count} layers, as no Lite has")
    experts.set_grouped_routing(model, config, gating)
    latent_attention.set_rope(model, rope_of(config), config.qk_rope_head_dim)
    model.set({"leading_dense_block_count": config.first_k_dense_replace})
    latent_attention.set_sizes(model, config)
    embeddings.add_with_head_and_norm(model, config)
    for layer in model.layers(count):
        norms.add_pre_norms(layer, config.hidden_size)
        latent_attention.add_projections(layer.at("self_attn"), config)
        experts.add_dense_or_grouped(layer, config, config.first_k_dense_replace, gating)
    _leave_out_mtp(model, config)


def _leave_out_mtp(model: Model, config: DeepSeek) -> None:
    count = config.num_hidden_layers
    left_out = []
    for layer in mtp.layers_after(model, count):
        left_out += layer.leave_out(".*")
    if left_out:
        model.warnings.append("The MTP layers are left out, as llama.cpp's converter leaves them out for this family.")
    else:
        mtp.set_layer_count(model, count, config.num_nextn_predict_layers, found=0)
