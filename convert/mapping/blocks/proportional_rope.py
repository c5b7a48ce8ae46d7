"""RoPE that spreads its frequencies over the whole head, and then rotates only the first pairs."""

import numpy as np

from gguf_tools.tensors.sources import constant

from ..builder import Model
from .rope import Rope

_NEVER_TURNS = 1e30  # a pair whose frequency is divided by this is not rotated


def add_proportional_factors(model: Model, rope: Rope, head_size: int) -> None:
    """Write the tensor that stops the last pairs of the full layers from turning. Any scaling is refused."""
    model.require(rope.rope_type in ("proportional", "default") and rope.factor in (None, 1), "scaled RoPE")
    rotated = rope.dimensions(head_size) if rope.rope_type == "proportional" else head_size
    is_rotated = np.arange(head_size // 2) < rotated // 2
    model.root.put("rope_freqs.weight", constant("the RoPE settings", np.where(is_rotated, 1, _NEVER_TURNS)))
