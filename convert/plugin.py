"""What another package needs to add a family. `__all__` is public; see docs/architecture.md#from-another-package."""

from gguf_tools.common import diagnostics
from gguf_tools.options.validation import validated
from gguf_tools.runtimes.architecture import Architecture

from .mapping import family as families
from .mapping.blocks import attention, embeddings, hyperparameters, rope
from .mapping.builder import Model, Scope
from .mapping.config import Decoder
from .mapping.in_transformers import InTransformers

__all__ = [
    "Architecture",
    "Decoder",
    "InTransformers",
    "Model",
    "Scope",
    "add_rope",
    "add_with_head_and_norm",
    "family",
    "major_difference",
    "minor_difference",
    "note",
    "paired_order",
    "set_architecture",
]

# Our own families call these unchecked, since mypy has seen their arguments.
family = validated(families.family)
set_architecture = validated(hyperparameters.set_architecture)
add_with_head_and_norm = validated(embeddings.add_with_head_and_norm)
paired_order = validated(attention.rope_permutation)
note = validated(diagnostics.note)
minor_difference = validated(diagnostics.minor_difference)
major_difference = validated(diagnostics.major_difference)


@validated
def add_rope(model: Model, config: Decoder, *, partial: bool = False, freq_factors: bool = False) -> None:
    """Write the config's RoPE settings. Raises `Error` for those that the architecture cannot run in llama.cpp.

    `partial` says that it can rotate part of a head, and `freq_factors` that it loads the tensor `rope_freqs`.
    """
    support = rope.RopeSupport.BASIC
    if partial:
        support |= rope.RopeSupport.PARTIAL
    if freq_factors:
        support |= rope.RopeSupport.FREQ_FACTORS
    rope.add_rope(model, rope.rope_of(config), config.head_size, support)
