"""Gemma 2 and 3."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from pydantic import Field

from gguf_tools.tensors.operations import apply

from ..checkpoint.fields import Flag, Layers, Length, Positive, Size
from ..mapping.blocks import decoder
from ..mapping.blocks.rope import Rope, add_rope, rope_of
from ..mapping.builder import Model, Scope
from ..mapping.config import Decoder
from ..mapping.family import family


class Gemma(Decoder):
    """What every generation shares."""

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Layers = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: str = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    tie_word_embeddings: Flag = True
    sliding_window: Length = 4096
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | str | None = None


class Gemma2(Gemma):
    vocab_size: Size = 256000
    max_position_embeddings: Length = 8192
    query_pre_attn_scalar: Positive = 256
    final_logit_softcapping: Positive | None = 30.0
    attn_logit_softcapping: Positive | None = 50.0


class Gemma3(Gemma):
    vocab_size: Size = 262208
    max_position_embeddings: Length = 131072
    query_pre_attn_scalar: Positive = 256
    rope_theta: Positive | None = 1e6
    rope_local_base_freq: Positive = 1e4
    sliding_window_pattern: Size = 6


def begin_gemma(model: Model, architecture: str, config: Gemma, slides: list[bool]) -> None:
    decoder.begin(model, architecture, config, decoder.GELU)
    model.require(not config.attention_bias, "attention_bias")
    model.require(config.use_bidirectional_attention in (None, False, "vision"), "bidirectional attention")
    decoder.add_window(model, config.sliding_window, slides)
    model.set({"final_logit_softcapping": config.final_logit_softcapping})
    decoder.frame(model, config)


def gemma_norms(layer: Scope, hidden: int) -> None:
    decoder.layer_norms(layer, hidden, "post_attention_norm")
    layer.norm("ffn_norm", "pre_feedforward_layernorm", hidden)
    layer.norm("post_ffw_norm", "post_feedforward_layernorm", hidden)


def add_sliding_theta(model: Model, sliding: Rope) -> None:
    model.require(
        sliding.rope_type == "default" and sliding.partial_rotary_factor == 1, "scaled RoPE in sliding layers"
    )
    model.set({"rope.freq_base_swa": sliding.rope_theta})


@family(Gemma2, "gemma2", "Gemma2ForCausalLM")
def gemma2(model: Model, config: Gemma2) -> None:
    model.norms_start_at_zero = True
    begin_gemma(model, "gemma2", config, config.layers_of("sliding_attention", 2))
    add_rope(model, rope_of(config), config.head_size)
    model.require(config.attn_logit_softcapping and config.final_logit_softcapping, "no soft cap on logits")
    model.set({"attn_logit_softcapping": config.attn_logit_softcapping})
    if head := model.tensors.pop("output.weight", None):  # a tied head may be stored again, quantized
        model.require(config.tie_word_embeddings and head.source.is_quantized, "a head that is not the embedding")
    for layer in _layers(model, config):
        _correct_query_scale(layer, "attn_q.weight", config, layers_of_27b=46)


@family(Gemma3, "gemma3_text", "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
def gemma3(model: Model, config: Gemma3) -> None:
    model.norms_start_at_zero = True
    begin_gemma(model, "gemma3", config, config.layers_of("sliding_attention", config.sliding_window_pattern))
    rope = rope_of(config)
    model.require(rope.rope_type != "yarn", "YaRN")  # the runtime would apply part of it to the sliding layers
    add_rope(model, rope, config.head_size)
    add_sliding_theta(model, rope_of(config, sliding_theta=config.rope_local_base_freq))
    for layer in _layers(model, config):
        decoder.qk_norms(layer, config.head_size, config.head_size)
        _correct_query_scale(layer, "attn_q_norm.weight", config, layers_of_27b=62)


def _layers(model: Model, config: Gemma) -> Iterator[Scope]:
    for layer in model.layers(config.num_hidden_layers):
        gemma_norms(layer, config.hidden_size)
        decoder.attention(layer, config)
        decoder.gated_mlp(layer.at("mlp"), config.hidden_size, config.intermediate_size)
        yield layer


def _correct_query_scale(layer: Scope, name: str, config: Gemma2 | Gemma3, layers_of_27b: int) -> None:
    """llama.cpp has no key for query_pre_attn_scalar, and guesses it from the depth. Q makes up any difference."""
    is_27b = config.num_hidden_layers == layers_of_27b
    assumed = config.hidden_size // config.num_attention_heads if is_27b else config.head_size
    if assumed != config.query_pre_attn_scalar:
        mapped = layer.model.tensors[layer.target + name]
        factor = np.float32(math.sqrt(assumed / config.query_pre_attn_scalar))
        layer.put(name, apply(mapped.source, partial(np.multiply, factor)), mapped.role)
