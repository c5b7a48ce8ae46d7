"""Nemotron-H: each layer is one Mamba-2, attention, MLP or MoE block."""

import math
from typing import Any

from pydantic import AliasChoices, Field, model_validator

from gguf_tools.tensors.operations import reshape

from ..checkpoint.fields import Count, Flag, Length, Positive, Size
from ..mapping.blocks import decoder, experts, mtp
from ..mapping.blocks.experts import EXPERT_COUNT, Gating, GroupedExperts
from ..mapping.blocks.state_space import convolution, decay
from ..mapping.builder import Model, Role, Scope
from ..mapping.family import family

_KINDS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}


class NemotronH(GroupedExperts):
    vocab_size: Size = 131072
    intermediate_size: Size = 21504
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = Field(128, validation_alias=AliasChoices("head_dim", "attention_head_dim"))
    max_position_embeddings: Length = 4096
    hidden_act: str = Field("relu2", validation_alias="mlp_hidden_act")
    rms_norm_eps: Positive = Field(1e-5, validation_alias="layer_norm_epsilon")
    hybrid_override_pattern: str = Field(pattern=r"^[M*E-]+$")
    mlp_bias: Flag = False
    use_bias: Flag = False
    use_conv_bias: Flag = True
    mamba_hidden_act: str = "silu"
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    ssm_state_size: Size = 128
    n_groups: Size = Field(8, validation_alias=AliasChoices("mamba_n_groups", "n_groups"))
    conv_kernel: Size = Field(4, validation_alias=AliasChoices("mamba_d_conv", "conv_kernel"))
    time_step_limit: tuple[float, Any] = (0, None)
    n_routed_experts: Size = Field(8, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    num_nextn_predict_layers: Count | None = 0

    @model_validator(mode="before")
    @classmethod
    def _one_pattern(cls, content: dict[str, Any]) -> dict[str, Any]:
        """The layers are a list in new configs, and a string in old ones."""
        listed = content.get("layers_block_type") or content.get("layer_types")
        pattern = content.get("hybrid_override_pattern", "ME*-")
        if isinstance(listed, list):
            pattern = "".join(_KINDS.get(str(kind), "?") for kind in listed)
        return content | {
            "hybrid_override_pattern": pattern,
            "num_hidden_layers": len(str(pattern)),
            "layer_types": None,
        }

    @property
    def inner_size(self) -> int:
        return self.mamba_num_heads * self.mamba_head_dim


@family(NemotronH, "nemotron_h", "NemotronHForCausalLM")
def nemotron_h(model: Model, config: NemotronH) -> None:
    pattern, hidden = config.hybrid_override_pattern, config.hidden_size
    has_mtp = "E" in pattern and model.root.has("mtp.")
    _add_keys(model, config, has_mtp)
    decoder.embedding_and_head(model, config, "embed_tokens" if model.root.has("embed_tokens.") else "embeddings")
    model.root.norm("output_norm", "norm_f", hidden)
    for layer in model.layers(len(pattern)):
        layer.norm("attn_norm", "norm", hidden)
        mixer, kind = layer.at("mixer"), pattern[layer.index]
        if kind == "M":
            _mamba(mixer, config)
        elif kind == "*":
            decoder.attention(layer, config, module="mixer")
        elif kind == "E":
            _moe(mixer, config)
        else:
            decoder.plain_mlp(mixer, "up_proj", "down_proj", hidden, config.intermediate_size, bias=config.mlp_bias)
    if has_mtp:  # llama.cpp holds its attention block and its MoE block in one layer
        first, second = (Scope(model, f"blk.{len(pattern)}.", f"mtp.layers.{index}.") for index in (0, 1))
        mtp.joining(first, hidden)
        first.norm("attn_norm", "norm", hidden)
        decoder.attention(first, config, module="mixer")
        second.norm("post_attention_norm", "norm", hidden)
        second.norm("nextn.shared_head_norm", "final_layernorm", hidden)
        _moe(second.at("mixer"), config)


def _add_keys(model: Model, config: NemotronH, has_mtp: bool) -> None:
    pattern = config.hybrid_override_pattern
    is_moe = "E" in pattern
    decoder.begin(model, "nemotron_h_moe" if is_moe else "nemotron_h", config, ("relu2",))
    model.require(not (is_moe and ("-" in pattern or config.mlp_bias)), "MoE layers beside MLP layers, or with biases")
    model.require(
        not config.use_bias and config.mamba_hidden_act in decoder.SILU, "use_bias or another mamba_hidden_act"
    )
    low, high = config.time_step_limit
    model.require(low == 0 and not (isinstance(high, int | float) and math.isfinite(high)), "a time_step_limit")
    model.require(config.mamba_num_heads % config.n_groups == 0 and config.inner_size <= 1 << 22, "these Mamba heads")
    mtp.follow_weights(model, len(pattern), config.num_nextn_predict_layers or 0, int(has_mtp))
    width = config.moe_intermediate_size if is_moe else config.intermediate_size
    model.set(
        {
            # The runtime tells a layer's kind by which of these two are zero.
            "attention.head_count_kv": [config.kv_heads * (kind == "*") for kind in pattern + "*" * has_mtp],
            "feed_forward_length": [width * (kind in "E-") for kind in pattern + "E" * has_mtp],
            "attention.layer_norm_epsilon": config.rms_norm_eps,
            "ssm.conv_kernel": config.conv_kernel,
            "ssm.inner_size": config.inner_size,
            "ssm.state_size": config.ssm_state_size,
            "ssm.time_step_rank": config.mamba_num_heads,
            "ssm.group_count": config.n_groups,
        }
    )
    if is_moe:
        experts.add_grouped_keys(model, config, Gating.SIGMOID)
        shared = config.moe_shared_expert_intermediate_size
        model.set({"expert_shared_feed_forward_length": shared, "moe_latent_size": config.moe_latent_size})


def _mamba(mixer: Scope, config: NemotronH) -> None:
    heads, inner, groups = config.mamba_num_heads, config.inner_size, config.n_groups
    channels = inner + 2 * groups * config.ssm_state_size
    mixer.linear("ssm_in", "in_proj", inner + channels + heads, config.hidden_size)
    mixer.put("ssm_conv1d.weight", convolution(mixer, channels, config.conv_kernel))
    if config.use_conv_bias:
        mixer.put("ssm_conv1d.bias", mixer.read("conv1d.bias", channels))
    mixer.put("ssm_dt.bias", mixer.read("dt_bias", heads))
    mixer.put("ssm_a", reshape(decay(mixer, heads), (heads, 1)))
    mixer.put("ssm_d", reshape(mixer.read("D", heads), (heads, 1)))
    mixer.put("ssm_norm.weight", reshape(mixer.read("norm.weight", inner), (groups, inner // groups)))
    mixer.linear("ssm_out", "out_proj", config.hidden_size, inner)


def _moe(mixer: Scope, config: NemotronH) -> None:
    count, hidden, width = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
    experts.router(mixer, count, hidden)
    experts.balancing_bias(mixer.at("gate"), count)
    if latent := config.moe_latent_size:
        mixer.linear("ffn_latent_down", "fc1_latent_proj", latent, hidden)
        mixer.linear("ffn_latent_up", "fc2_latent_proj", hidden, latent)
    for name, shape in (("up", (width, latent or hidden)), ("down", (latent or hidden, width))):
        mixer.put(
            f"ffn_{name}_exps.weight",
            experts.each_expert(mixer.at("experts"), count, f"{name}_proj", *shape),
            Role.MATMUL,
        )
    shared = config.moe_shared_expert_intermediate_size
    decoder.plain_mlp(mixer.at("shared_experts"), "up_proj", "down_proj", hidden, shared, bias=False, suffix="_shexp")
