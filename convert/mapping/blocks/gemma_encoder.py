"""Gemma as an encoder, whose attention and sliding window reach both ways."""

from ..builder import Model, Role
from . import hyperparameters
from .gemma import Gemma


def begin_gemma_encoder(model: Model, architecture: str, config: Gemma, window: int, slides: list[bool]) -> None:
    """Write the common keys, and map the embedding and the final norm. `window` counts the tokens on both sides."""
    hyperparameters.set_architecture(model, architecture, config, hyperparameters.GELU)
    model.require(not config.attention_bias, "attention_bias")
    model.require(not config.is_causal, "is_causal")
    # llama.cpp aborts if an encoder leaves one of its attention masks unused.
    model.require(not all(slides), "no layer with full attention")
    model.require(any(slides), "no layer with a sliding window")
    model.set(
        {"attention.causal": False, "attention.sliding_window": window, "attention.sliding_window_pattern": slides}
    )
    model.root.linear("token_embd", "embed_tokens", config.vocab_size, config.hidden_size, role=Role.EMBEDDING)
    model.root.norm("output_norm", "norm", config.hidden_size)
