"""Gemma 3n: several residual streams (AltUp), a low-rank path beside attention (LAuReL), and per-layer inputs."""

import numpy as np
from pydantic import Field, field_validator

from gguf_tools.common.diagnostics import minor_difference
from gguf_tools.tensors.operations import stack, take

from ..checkpoint.fields import Count, Layers, Length, Positive, Size
from ..mapping.blocks import attention, feed_forward, norms
from ..mapping.blocks.gemma import Gemma, add_per_layer_input, add_per_layer_projection, add_rope_by_kind, begin_gemma
from ..mapping.builder import Model, Role, Scope
from ..mapping.family import family

# llama.cpp reads no key for any of these.
_STREAMS = 4
_LAUREL_RANK = 64
_INPUT_SIZE = 256
_LAYERS_WITH_CACHE = 20
_SPARSE_LAYERS, _SPARSITY = 10, 0.95
_SOFT_CAP = 30.0


class Gemma3n(Gemma):
    """The keys and defaults of transformers' `Gemma3nTextConfig`."""

    # Clipping is for training, and transformers does not read the other two.
    harmless_keys = {"altup_coef_clip", "altup_lr_multiplier", "query_pre_attn_scalar"}
    assumed_values = {
        "altup_active_idx": 0,
        "altup_correct_scale": True,
        "altup_num_inputs": _STREAMS,
        "hidden_size_per_layer_input": _INPUT_SIZE,
        "laurel_rank": _LAUREL_RANK,
    }

    vocab_size: Size = 262400
    vocab_size_per_layer_input: Size = 262144
    hidden_size: Size = 2048
    intermediate_size: Size = 16384
    num_hidden_layers: Layers = 35
    num_key_value_heads: Size | None = 2
    max_position_embeddings: Length = 32768
    sliding_window: Length = 512
    final_logit_softcapping: Positive | None = _SOFT_CAP
    rope_theta: Positive | None = 1e6
    rope_local_base_freq: Positive = 1e4
    num_kv_shared_layers: Count = 15
    sparsities: list[float] | None = Field(None, validation_alias="activation_sparsity_pattern")

    @field_validator("intermediate_size", mode="before")
    @classmethod
    def _one_width(cls, stated: object) -> object:
        if not isinstance(stated, list) or not stated:
            return stated
        if any(width != stated[0] for width in stated):
            raise ValueError("llama.cpp's gemma3n architecture cannot run layers of several widths")
        return stated[0]


@family(Gemma3n, "gemma3n_text", "Gemma3nForCausalLM", "Gemma3nForConditionalGeneration")
def gemma3n(model: Model, config: Gemma3n) -> None:
    """Map a Gemma 3n that has the settings of the published ones, since llama.cpp fixes most of them."""
    slides, hidden = config.layers_of("sliding_attention", 5), config.hidden_size
    begin_gemma(model, "gemma3n", config, slides)
    _require_fixed_settings(model, config, slides)
    add_rope_by_kind(model, config, config.rope_local_base_freq)
    _add_per_layer_embedding(model.root, config)
    add_per_layer_projection(model.root, config, _INPUT_SIZE)
    for name, module in (("altup_proj", "altup_projections"), ("altup_unembd_proj", "altup_unembed_projections")):
        matrices = [model.root.read(f"{module}.{index}.weight", hidden, hidden) for index in range(_STREAMS - 1)]
        model.root.put(f"{name}.weight", stack(matrices))
    for layer in model.layers(config.num_hidden_layers):
        norms.add_sandwich_norms(layer, hidden)
        if layer.index < _LAYERS_WITH_CACHE:
            attention.add_with_qk_norms(layer, config)
        elif layer.has("self_attn.k_norm."):
            attention.add_with_qk_norms(layer, config)
            for letter in "kv":  # llama.cpp loads no scales for a cache that is another layer's
                model.tensors.pop(f"{layer.target}attn_{letter}.{letter}_scale", None)
        else:
            _add_attention_without_cache(layer.at("self_attn"), config, slides[layer.index])
        feed_forward.add_gated(layer.at("mlp"), hidden, config.intermediate_size)
        add_per_layer_input(layer, hidden, _INPUT_SIZE)
        _add_altup(layer.at("altup"), hidden)
        _add_laurel(layer.at("laurel"), hidden)


def _require_fixed_settings(model: Model, config: Gemma3n, slides: list[bool]) -> None:
    count = config.num_hidden_layers
    model.require(config.final_logit_softcapping == _SOFT_CAP, f"a final_logit_softcapping other than {_SOFT_CAP}")
    model.require(any(slides), "no sliding layer")

    shared = max(count - _LAYERS_WITH_CACHE, 0)
    model.require(config.num_kv_shared_layers == shared, f"a num_kv_shared_layers other than {shared}")
    if shared:
        last_with_cache = slides[_LAYERS_WITH_CACHE - 2 : _LAYERS_WITH_CACHE]
        feature = "shared caches that are not those of a sliding layer and of the full one after it"
        model.require(last_with_cache == [True, False], feature)

    fixed = [_SPARSITY if index < _SPARSE_LAYERS else 0.0 for index in range(count)]
    default = fixed if count > _SPARSE_LAYERS else [0.0] * count
    feature = f"an activation_sparsity_pattern other than {_SPARSITY} in just the first {_SPARSE_LAYERS} layers"
    model.require((config.sparsities or default) == fixed, feature)
    text = "llama.cpp divides the variance in the sparse layers by n - 1, not n, which moves their cut-off by 1 in 2n."
    model.warnings.append(minor_difference("sparsity-variance", "activation_sparsity_pattern", text))


def _add_per_layer_embedding(root: Scope, config: Gemma3n) -> None:
    """llama.cpp wants a row for every token. As in transformers, those of images and audio get the first."""
    rows = config.vocab_size_per_layer_input
    table = root.read("embed_tokens_per_layer.weight", rows, _INPUT_SIZE * config.num_hidden_layers)
    if rows != config.vocab_size:
        tokens = np.arange(config.vocab_size)
        table = take(table, -2, np.where(tokens < rows, tokens, 0))
    root.put("per_layer_token_embd.weight", table, Role.EMBEDDING)


def _add_attention_without_cache(block: Scope, config: Gemma3n, slides: bool) -> None:
    """llama.cpp loads K and V here too, and never uses them. It gets those of the layer whose cache this one reads."""
    block.linear("attn_q", "q_proj", config.q_size, config.hidden_size)
    block.linear("attn_output", "o_proj", config.hidden_size, config.q_size)
    block.norm("attn_q_norm", "q_norm", config.head_size)
    owner = _LAYERS_WITH_CACHE - (2 if slides else 1)
    for name in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight"):
        mapped = block.model.tensors[f"blk.{owner}.{name}"]
        block.put(name, mapped.source, mapped.role)


def _add_altup(block: Scope, hidden: int) -> None:
    block.linear("altup_router", "modality_router", _STREAMS, hidden, role=Role.FLOAT)
    block.norm("altup_router_norm", "router_norm", hidden)
    block.linear("altup_predict_coef", "prediction_coefs", _STREAMS**2, _STREAMS, role=Role.FLOAT)
    block.linear("altup_correct_coef", "correction_coefs", _STREAMS, _STREAMS, role=Role.FLOAT)
    block.put("altup_correct_scale.weight", block.read("correct_output_scale", hidden))


def _add_laurel(block: Scope, hidden: int) -> None:
    """llama-quantize leaves these small matrices as floats too."""
    block.linear("laurel_l", "linear_left", _LAUREL_RANK, hidden, role=Role.FLOAT)
    block.linear("laurel_r", "linear_right", hidden, _LAUREL_RANK, role=Role.FLOAT)
    block.norm("laurel_post_norm", "post_laurel_norm", hidden)
