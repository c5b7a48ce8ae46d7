"""Choose a Hadamard rotation, which spreads the outliers of a matmul's weights and inputs over a block of columns.

QuIP# (Tseng et al., 2024, arXiv:2402.04396) and QuaRot (Ashkboos et al., 2024, arXiv:2404.00456). The file holds
W·D·H, and llama.cpp rotates the input to match.
"""

import hashlib
from collections.abc import Container

from gguf_tools.planning.model_spec import ModelSpec
from gguf_tools.runtimes.architectures import architecture_of
from gguf_tools.runtimes.hadamard import Folding, Rotation, is_foldable
from gguf_tools.runtimes.mtp import is_in_mtp_layer, is_skipped_by_default
from gguf_tools.tensors.names import OUTPUT, TOKEN_EMBEDDING

_BLOCK_SIZES = (256, 128, 64, 32)  # larger ones gain nothing
_ENOUGH = 0.9  # of the values that the smallest block would rotate


def folding_for(spec: ModelSpec, wanted: Container[str]) -> Folding | None:
    """A rotation of those `wanted` weights that llama.cpp can run rotated; None if there is none."""
    metadata, architecture = spec.metadata, architecture_of(spec.metadata)
    if not architecture.takes_hadamard:
        return None
    # llama.cpp fails on a folded weight in an MTP layer that it skips.
    names = [it for it in spec.weights if is_foldable(it) and not is_skipped_by_default(metadata, it, spec.defaults)]
    has_mtp = any(is_in_mtp_layer(metadata, name) for name in spec.defaults)
    # An embedding that is not the head gains little, and draft models and adapters read it as it is stored.
    if OUTPUT not in spec.defaults and (architecture.takes_rotated_mtp_embedding or not has_mtp):
        names += spec.weights.keys() & {TOKEN_EMBEDDING}
    sources = {name: spec.weights[name].source for name in names if name in wanted}

    def values_rotated(size: int) -> int:
        return sum(it.rows * it.row_length for it in sources.values() if it.row_length % size == 0)

    size = next(it for it in _BLOCK_SIZES if values_rotated(it) >= _ENOUGH * values_rotated(_BLOCK_SIZES[-1]))
    widths = {name: source.row_length for name, source in sources.items() if source.row_length % size == 0}
    weights, is_tied = tuple(name for name in widths if name != TOKEN_EMBEDDING), TOKEN_EMBEDDING in widths
    rotation = Rotation(size, {width: _signs(width) for width in sorted(set(widths.values()))})
    return Folding(rotation, weights, has_latent_embedding=is_tied, has_tied_head=is_tied) if weights else None


def _signs(width: int) -> tuple[int, ...]:
    """From a hash, since numpy does not promise the same random numbers in every release."""
    return tuple(1 - 2 * (byte & 1) for byte in hashlib.shake_128(b"%d" % width).digest(width))
