"""MiMo-V2-Flash, and the text model of MiMo-V2.5 and later."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import AliasChoices, BeforeValidator, Field

from gguf_tools.common.errors import Error
from gguf_tools.tensors.operations import concatenate, take
from gguf_tools.tensors.sources import Source

from ..checkpoint.fields import Count, Layers, Length, Positive, Size
from ..checkpoint.raw import RawTensor
from ..formats.module import StoredModule
from ..mapping.blocks import attention, embeddings, experts, feed_forward, hyperparameters, layer_lists, mtp, norms
from ..mapping.blocks.experts import EXPERT_COUNT, GroupedExperts
from ..mapping.blocks.layer_lists import MlpKinds
from ..mapping.blocks.rope import RopeSupport, add_rope, rope_of
from ..mapping.builder import Model, Role, Scope
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers
from ..mapping.weights import Taken


def _with_transformers_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers passes over most of the release's keys, since its defaults say the same. Another model's may not."""
    config = MiMoV2.model_validate(settings)
    ropes = {
        "full_attention": rope_of(config),
        "sliding_attention": rope_of(config, sliding_theta=config.swa_rope_theta),
    }
    plain = {"rope_type", "rope_theta", "partial_rotary_factor"}
    return settings | {
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in config.slides],
        "mlp_layer_types": ["sparse" if is_sparse else "dense" for is_sparse in config.is_sparse],
        "rope_parameters": {kind: rope.model_dump(include=plain) for kind, rope in ropes.items()},
        "rms_norm_eps": config.rms_norm_eps,
    }


class MiMoV2(GroupedExperts):
    """The keys and defaults of transformers' `MiMoV2FlashConfig`, and the release's own."""

    # Their effect shows in the tensors, or they repeat the window.
    harmless_keys = {"swa_num_attention_heads", "swa_head_dim", "swa_v_head_dim", "attention_chunk_size"}
    harmless_keys |= {"attention_projection_layout", "moe_router_dtype"}
    harmless_keys |= {"vision_model_type", "processor_config"}  # the towers'
    assumed_values = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
    }
    other_parts = r"(audio_encoder|speech_embeddings)\."
    in_transformers = InTransformers(
        adapt_config=_with_transformers_keys, renames=((r"\.sinks$", ".attention_sink_bias"),)
    )

    vocab_size: Size = 152576
    intermediate_size: Size = 16384
    num_hidden_layers: Layers = 48
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 4
    swa_num_key_value_heads: Size | None = None
    head_dim: Size | None = 192
    v_head_dim: Size = 128
    attention_value_scale: Positive | None = 0.707
    max_position_embeddings: Length = 131072
    rms_norm_eps: Positive = Field(1e-5, validation_alias=AliasChoices("layernorm_epsilon", "rms_norm_eps"))
    rope_theta: Positive | None = 5e6
    swa_rope_theta: Positive = 10000.0
    partial_rotary_factor: Positive | None = 0.334
    sliding_window: Length = 129
    sliding_window_size: Size | None = None  # without the token itself
    hybrid_layer_pattern: list[int] | None = None
    n_routed_experts: Size = Field(256, validation_alias=EXPERT_COUNT)
    n_shared_experts: Count | None = None
    moe_intermediate_size: Size = 2048
    routed_scaling_factor: Annotated[Positive, BeforeValidator(lambda value: 1.0 if value is None else value)] = 1.0
    mlp_layer_types: MlpKinds | None = None
    moe_layer_freq: list[int] | None = None
    num_nextn_predict_layers: Count | None = None

    @property
    def slides(self) -> list[bool]:
        """For each layer, whether it has a sliding window."""
        if self.layer_types is not None:
            return [kind == "sliding_attention" for kind in self.layer_types]
        if self.hybrid_layer_pattern is not None:
            return list(map(bool, layer_lists.for_each_layer(self, "hybrid_layer_pattern", self.hybrid_layer_pattern)))
        return [index > 0 and (index + 1) % 6 != 0 for index in range(self.num_hidden_layers)]

    @property
    def is_sparse(self) -> list[bool]:
        """For each layer, whether it has experts."""
        return layer_lists.sparse_layers(self, self.mlp_layer_types, self.moe_layer_freq, leading_dense=1)


@family(MiMoV2, "mimo_v2_flash", "MiMoV2FlashForCausalLM", "MiMoV2ForCausalLM")
def mimo_v2(model: Model, config: MiMoV2) -> None:
    """Map a MiMo-V2, whose sliding layers have attention sinks and more key-value heads than the full ones."""
    count, hidden = config.num_hidden_layers, config.hidden_size
    hyperparameters.set_architecture(model, "mimo2", config)
    model.require(not config.attention_bias and not config.n_shared_experts, "attention_bias, or a shared expert")
    model.require(config.norm_topk_prob and config.routed_scaling_factor == 1, "expert weights that do not sum to one")
    experts.set_grouped_routing(model, config)
    _add_ropes(model, config)

    mtp_layers = _mtp_layers(model, count)
    declared = config.num_nextn_predict_layers  # the release does not state it
    mtp.set_layer_count(model, count, len(mtp_layers) if declared is None else declared, len(mtp_layers))
    slides = config.slides + [True] * len(mtp_layers)
    window = config.sliding_window_size + 1 if config.sliding_window_size else config.sliding_window
    attention.set_sliding_window(model, window, slides)
    sliding_kv_heads = config.swa_num_key_value_heads or 2 * config.kv_heads
    model.require(config.num_attention_heads % sliding_kv_heads == 0, "key-value heads with uneven shares")
    kv_heads = [sliding_kv_heads if sliding else config.kv_heads for sliding in slides]
    model.set(
        {
            "attention.head_count_kv": kv_heads,
            "attention.value_length": config.v_head_dim,
            "attention.value_scale": config.attention_value_scale,
        }
    )

    embeddings.add_with_head_and_norm(model, config, can_tie=False)
    is_sparse = config.is_sparse
    for layer in model.layers(count):
        norms.add_pre_norms(layer, hidden)
        _add_attention(layer.at("self_attn"), config, kv_heads[layer.index], has_sinks=slides[layer.index])
        if is_sparse[layer.index]:
            experts.add_dense_or_grouped(layer.at("mlp"), config, dense_layers=0)
        else:
            feed_forward.add_gated(layer.at("mlp"), hidden, config.intermediate_size)
    for layer in mtp_layers:
        mtp.add_input_projection(layer, hidden)
        layer.norm("attn_norm", "input_layernorm", hidden)
        layer.norm("ffn_norm", "pre_mlp_layernorm", hidden)
        layer.norm("layer_output_norm", "final_layernorm", hidden)
        _add_attention(layer.at("self_attn"), config, sliding_kv_heads, has_sinks=True)
        _fuse_qkv(layer)
        feed_forward.add_gated(layer.at("mlp"), hidden, config.intermediate_size)


def _fuse_qkv(layer: Scope) -> None:
    """llama.cpp loads an MTP layer whose Q, K and V are apart, and then aborts when it drafts with it."""
    tensors = layer.model.tensors
    if f"{layer.target}attn_q.weight" in tensors:
        parts = [tensors.pop(f"{layer.target}attn_{letter}.weight").source for letter in "qkv"]
        layer.put("attn_qkv.weight", concatenate(parts), Role.MATMUL)


def _add_ropes(model: Model, config: MiMoV2) -> None:
    full, sliding = rope_of(config), rope_of(config, sliding_theta=config.swa_rope_theta)
    model.require(full.rope_type == sliding.rope_type == "default", "RoPE scaling")
    model.require(full.partial_rotary_factor == sliding.partial_rotary_factor, "two partial_rotary_factors")
    add_rope(model, full, config.head_size, RopeSupport.PARTIAL)
    model.set({"rope.freq_base_swa": sliding.rope_theta})


def _mtp_layers(model: Model, count: int) -> list[Scope]:
    found: list[Scope] = []
    while model.root.has(f"mtp.layers.{len(found)}.") and not model.skips_mtp:
        index = count + len(found)
        found.append(Scope(model, f"blk.{index}.", f"mtp.layers.{len(found)}.", index))
    return found


def _add_attention(block: Scope, config: MiMoV2, kv_heads: int, *, has_sinks: bool) -> None:
    hidden, heads = config.hidden_size, config.num_attention_heads
    sizes = (config.q_size, kv_heads * config.head_size, kv_heads * config.v_head_dim)
    if block.has("qkv_proj."):  # V2.5 has a rank for each key-value head of a full layer
        _add_ranked_qkv(block, sizes, hidden, ranks=config.kv_heads)
    else:
        for letter, size in zip("qkv", sizes, strict=True):
            block.linear(f"attn_{letter}", f"{letter}_proj", size, hidden)
    block.linear("attn_output", "o_proj", hidden, heads * config.v_head_dim)
    attention.add_kv_cache_scales(block)
    if has_sinks:
        block.put("attn_sinks.weight", block.read("sinks" if block.has("sinks") else "attention_sink_bias", heads))


def _add_ranked_qkv(block: Scope, sizes: tuple[int, int, int], hidden: int, ranks: int) -> None:
    """Map the block's `qkv_proj` to Q, K and V, which have `sizes` rows. Each rank has FP8 scales of its own.

    It is stored as tensor parallelism split it: the Q, K and V of one rank after another. Raises `Error` if it is
    stored otherwise, since the order of its rows is then unknown.
    """
    weights, key = block.model.weights, f"{block.origin}qkv_proj"
    assert weights
    rank_sizes = [size // ranks for size in sizes]
    shape = (sum(rank_sizes), hidden)
    parts = {name: weights.tensors.get(name) for name in (f"{key}.weight", f"{key}.weight_scale_inv")}
    stored = {name: part for name, part in parts.items() if part and len(part.shape) == 2}
    if len(stored) < len(parts) or any(part.shape[0] % ranks for part in stored.values()):
        raise Error(
            f"{key} is not FP8 in blocks for {ranks} ranks, so the order of its rows is unknown. "
            "Convert the release that it was made from."
        )
    by_rank = []
    for rank in range(ranks):
        shares = {name: _share(part, rank, ranks) for name, part in stored.items()}
        by_rank.append(weights.format.decode(StoredModule(key, key, shape, shares, is_parameter=False)))
    block.leave_out(r"qkv_proj\.weight(_scale_inv)?$")

    start = 0
    for letter, size in zip("qkv", rank_sizes, strict=True):
        projection: Source = concatenate([take(share, -2, np.arange(start, start + size)) for share in by_rank])
        block.put(f"attn_{letter}.weight", projection, Role.MATMUL)
        weights.taken[f"{block.origin}{letter}_proj.weight"] = Taken(projection, is_transposed=False)  # for the runner
        start += size


def _share(matrix: RawTensor, rank: int, ranks: int) -> RawTensor:
    rows, columns = matrix.shape
    return replace(matrix, shape=(rows // ranks, columns), offset=matrix.offset + rank * matrix.size // ranks)
