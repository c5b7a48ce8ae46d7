"""Mistral, which llama.cpp runs as a Llama."""

from ..mapping.blocks import attention
from ..mapping.blocks.llama import Mistral, add_dense_llama
from ..mapping.builder import Model
from ..mapping.family import family


@family(Mistral, "mistral", "MistralForCausalLM")
def mistral(model: Model, config: Mistral) -> None:
    """Map a Mistral: a Llama that may have a sliding window."""
    add_dense_llama(model, "llama", config)
    attention.limit_context_to_window(model, config, config.sliding_window)
