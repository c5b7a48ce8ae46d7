"""Llama 1 to 3."""

from ..mapping.blocks.llama import Llama, add_dense_llama
from ..mapping.builder import Model
from ..mapping.family import family


@family(Llama, "llama", "LlamaForCausalLM")
def llama(model: Model, config: Llama) -> None:
    """Map a Llama."""
    add_dense_llama(model, "llama", config)
