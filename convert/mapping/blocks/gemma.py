"""The config and the layers that the generations of Gemma share."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from pydantic import Field

from gguf_tools.tensors.operations import apply

from ...checkpoint.fields import Flag, Layers, Length, Positive, Size
from ..builder import Model, Scope
from ..config import Decoder
from . import attention, embeddings, feed_forward, hyperparameters, norms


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


def begin_gemma(model: Model, architecture: str, config: Gemma, slides: list[bool]) -> None:
    """Write the common keys, and map all that is outside the layers. `slides` says which layers have the window."""
    hyperparameters.set_architecture(model, architecture, config, hyperparameters.GELU)
    model.require(not config.attention_bias, "attention_bias")
    model.require(config.use_bidirectional_attention in (None, False, "vision"), "bidirectional attention")
    attention.set_sliding_window(model, config.sliding_window, slides)
    model.set({"final_logit_softcapping": config.final_logit_softcapping})
    embeddings.add_with_head_and_norm(model, config)


def gemma_layers(model: Model, config: Gemma) -> Iterator[Scope]:
    """Map each layer's norms, attention and feed-forward block, and yield it so that the caller can add to it."""
    for layer in model.layers(config.num_hidden_layers):
        norms.add_sandwich_norms(layer, config.hidden_size)
        attention.add_projections(layer, config)
        feed_forward.add_gated(layer.at("mlp"), config.hidden_size, config.intermediate_size)
        yield layer


def correct_query_scale(layer: Scope, name: str, config: Gemma, scalar: float, layers_of_27b: int) -> None:
    """Rescale the tensor `name`, which is Q or its norm, so that attention is scaled by `scalar` ** -0.5.

    llama.cpp has no key for query_pre_attn_scalar. It assumes the head size, except at the depth of the 27B model.
    """
    is_27b = config.num_hidden_layers == layers_of_27b
    assumed = config.hidden_size // config.num_attention_heads if is_27b else config.head_size
    if assumed != scalar:
        mapped = layer.model.tensors[layer.target + name]
        factor = np.float32(math.sqrt(assumed / scalar))
        layer.put(name, apply(mapped.source, partial(np.multiply, factor)), mapped.role)
