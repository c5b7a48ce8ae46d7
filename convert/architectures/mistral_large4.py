"""The text model of Mistral Large 4. Its checkpoints have Mistral's own names, also when transformers saves them."""

from typing import Any

import numpy as np
from pydantic import Field

from gguf_tools.common.arrays import Floats
from gguf_tools.tensors.elementwise import apply

from ..checkpoint.fields import Count, Layers, Length, Positive, Size
from ..mapping.blocks import deepseek, experts, feed_forward, indexer, latent_attention, mtp
from ..mapping.blocks.rope import RopeSupport, add_rope, rope_of
from ..mapping.builder import Model, Role, Scope
from ..mapping.config import all_but_every
from ..mapping.family import family
from ..mapping.feeds import ATTENTION, FEED_FORWARD
from ..mapping.in_transformers import InTransformers

_ROPE = {"rope_type": "yarn", "factor": 2048.0, "original_max_position_embeddings": 512, "attention_factor": 1.0}
_INDEXER_EPSILON = 1e-6
_RENAMES = (
    (r"^embed_tokens\.", "tok_embeddings."),
    (r"^lm_head\.", "output."),
    (r"^rotary_emb\.", "lerope."),
    (r"\.input_layernorm\.", ".attention_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.self_attn\.", ".attention."),
    (r"\.(q|o|kv_b)_proj\.", r".w\1."),
    (r"\.kv_a_proj_with_mqa\.", ".wkv_a_with_mqa."),
    (r"\.kv_a_layernorm\.", ".kv_a_norm."),
    (r"\.softmax_scaling\.(s|b)\w+$", r".ssmax_scaling.\1"),
    (r"\.mlp\.(?=gate\.|experts\.|shared_experts\.)", "."),
    (r"\.mlp\.", ".feed_forward."),
    (r"\.gate_proj\.", ".w1."),
    (r"\.down_proj\.", ".w2."),
    (r"\.up_proj\.", ".w3."),
)


def _capped(logits: Any, config: Any) -> Any:
    """What transformers' multimodal class does to the head's output."""
    cap = config.final_logit_softcapping
    return (logits / cap).tanh() * cap


class MistralLarge4(deepseek.ListsDenseLayers, indexer.SharesIndexers):
    """The keys and defaults of transformers' `MistralLarge4TextConfig`."""

    other_parts = r"(vision_encoder|vision_language_adapter|patch_merger|pre_mm_projector_norm)\."
    in_transformers = InTransformers(stack_class="MistralLarge4TextModel", renames=_RENAMES, finish_logits=_capped)

    vocab_size: Size = 204800
    hidden_size: Size = 6144
    intermediate_size: Size = 24576
    num_hidden_layers: Layers = 72
    num_attention_heads: Size = 64
    max_position_embeddings: Length = 1048576
    rms_norm_eps: Positive = 1e-5
    rope_parameters: dict[str, Any] | None = _ROPE
    no_rope_layers: list[Count] | None = None  # despite its name, 1 for a layer that has RoPE
    no_rope_layer_interval: Size = 4
    kv_source_layers: list[Count] | None = None
    q_lora_rank: None = None
    qk_nope_head_dim: Size = 64
    index_n_heads: Size = 32
    first_k_dense_replace: Count = 1
    n_routed_experts: Size = Field(128, validation_alias=experts.EXPERT_COUNT)
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 6144
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.0
    final_logit_softcapping: Positive = 30.0

    @property
    def has_rope(self) -> list[bool]:
        """Which layers have RoPE."""
        if self.no_rope_layers:
            return [bool(each) for each in self.no_rope_layers]
        return all_but_every(self.no_rope_layer_interval, self.num_hidden_layers)

    @property
    def kv_sources(self) -> list[int]:
        """For each layer, the one whose latent vectors it attends to."""
        return self.kv_source_layers or list(range(self.num_hidden_layers))


@family(MistralLarge4, "mistral_large4_text", "MistralLarge4ForConditionalGeneration")
def mistral_large4(model: Model, config: MistralLarge4) -> None:
    """Map sparse latent attention whose layers may lack RoPE, and may share another's cache or indexer."""
    root, hidden, rope = model.root, config.hidden_size, rope_of(config)
    deepseek.set_keys(model, "mistral-large4", config, experts.SOFTMAX)
    model.require(config.norm_topk_prob, "no norm_topk_prob")
    model.require(not config.tie_word_embeddings, "tie_word_embeddings")
    model.require(not rope.mscale_all_dim, "RoPE with an mscale_all_dim")
    add_rope(model, rope, config.qk_rope_head_dim, RopeSupport.APPROXIMATE_YARN)
    _require_usable_sources(model, config)
    indexer.require_every_layer_sparse(model, config)
    indexer.set_sizes(model, config)
    indexer.set_owners(model, config, config.has_indexer)
    model.set(
        {
            "attention.layer_norm_epsilon": _INDEXER_EPSILON,
            "attention.rope_pattern": config.has_rope,
            "attention.kv_source_map": config.kv_sources,
            "final_logit_softcapping": config.final_logit_softcapping,
        }
    )
    root.linear("token_embd", "tok_embeddings", config.vocab_size, hidden, role=Role.EMBEDDING)
    root.linear("output", "output", config.vocab_size, hidden)
    root.norm("output_norm", "norm", hidden)
    root.put("rope_freqs.weight", apply(root.read("lerope.alpha", config.qk_rope_head_dim // 2), _as_divisors))
    model.used_otherwise = ("attn_norm",)  # the indexer norms its output again
    for layer in model.layers(config.num_hidden_layers):
        layer.norm("attn_norm", "attention_norm", hidden, feeds=ATTENTION)
        layer.norm("ffn_norm", "ffn_norm", hidden, feeds=FEED_FORWARD)
        _add_attention(layer.at("attention"), config)
        _add_feed_forward(layer, config)
    if root.leave_out("mtp_") and not model.skips_mtp:
        mtp.note_left_out(model, "they are a DSpark draft model, which is not converted.")


def _as_divisors(logarithms: Floats) -> Floats:
    """The model learns the logarithm of a factor on each RoPE frequency, and llama.cpp divides."""
    return np.exp(-logarithms)


def _require_usable_sources(model: Model, config: MistralLarge4) -> None:
    """The model shares only the latest cache of each kind, with RoPE or without, whatever layer the config names."""
    has_rope, sources, count = config.has_rope, config.kv_sources, config.num_hidden_layers
    model.require(len(has_rope) == len(sources) == count, f"no_rope_layers or kv_source_layers not for {count} layers")
    latest: dict[bool, int] = {}
    for index, source in enumerate(sources):
        if source != index:
            model.require(latest.get(has_rope[index]) == source, f"the cache of layer {source} in layer {index}")
        elif index in sources[index + 1 :]:
            latest[has_rope[index]] = index


def _add_attention(block: Scope, config: MistralLarge4) -> None:
    hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
    key_size = config.qk_nope_head_dim + config.qk_rope_head_dim
    rope_size = config.qk_rope_head_dim if config.has_rope[block.index] else 0
    block.linear("attn_q", "wq", heads * key_size, hidden)
    if config.kv_sources[block.index] == block.index:
        block.linear("attn_kv_a_mqa", "wkv_a_with_mqa", latent + rope_size, hidden)
        block.norm("attn_kv_a_norm", "kv_a_norm", latent)
    latent_attention.split_kv_b(block, config.model_copy(update={"qk_nope_head_dim": key_size - rope_size}), "wkv_b")
    block.linear("attn_output", "wo", hidden, heads * config.v_head_dim)
    _add_softmax_scaling(block, "attn_ssmax", heads)
    if config.has_indexer[block.index]:
        indexer.add_indexer(block, config, "indexer")
        block.norm("indexer.q_norm", "indexer.q_input_norm", hidden, bias=True)
        _add_softmax_scaling(block.at("indexer"), "indexer.ssmax", config.index_n_heads)


def _add_softmax_scaling(block: Scope, name: str, heads: int) -> None:
    block.put(f"{name}.weight", block.read("ssmax_scaling.s", heads))
    block.put(f"{name}.bias", block.read("ssmax_scaling.b", heads))


def _add_feed_forward(layer: Scope, config: MistralLarge4) -> None:
    hidden, count, width = config.hidden_size, config.n_routed_experts, config.moe_intermediate_size
    if layer.index < config.dense_layers:
        feed_forward.add_gated(layer.at("feed_forward"), hidden, config.intermediate_size, feed_forward.NUMBERED)
        return
    experts.add_router(layer, count, hidden)
    experts.add_routed(layer, count, hidden, width)
    shared_width = width * (config.n_shared_experts or 0)
    feed_forward.add_gated(layer.at("shared_experts"), hidden, shared_width, feed_forward.NUMBERED, suffix="_shexp")
