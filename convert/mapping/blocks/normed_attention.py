"""Attention with a norm on each head's Q and K, and no biases, as Qwen3 has it."""

from ..builder import Model, Scope
from ..config import Decoder
from . import attention, embeddings, hyperparameters


def begin_model(model: Model, architecture: str, config: Decoder, *, can_tie: bool = True) -> None:
    """Write the common keys, refuse biases in attention, and map all that is outside the layers."""
    hyperparameters.set_architecture(model, architecture, config)
    model.require(not config.attention_bias, "attention_bias")
    embeddings.add_with_head_and_norm(model, config, can_tie=can_tie)


def add_normed_attention(layer: Scope, config: Decoder) -> None:
    """Map a layer's four projections, and the norms of Q and K."""
    attention.add_projections(layer, config)
    attention.add_qk_norms(layer, config.head_size, config.head_size)
