"""Compare every key and tensor of a file with what its source gives. Neither model is run.

No limit on the divergence can see a missing bias, one wrong scale in a deep model, or RoPE scaling that only long
prompts use. Comparing the contents does.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gguf_tools.codecs.coding import can_decode
from gguf_tools.common.errors import Error
from gguf_tools.container.parts import GgufModel
from gguf_tools.container.types import F32
from gguf_tools.container.values import Metadata
from gguf_tools.runtimes import pooling
from gguf_tools.runtimes.architectures import architecture_of, hyperparameter
from gguf_tools.runtimes.hyperparameters import effective_hyperparameters
from gguf_tools.runtimes.precision import PREC_A4_KEY
from gguf_tools.tensors.names import layer_of
from gguf_tools.tensors.operations import take
from gguf_tools.tensors.rounding_error import usual_error
from gguf_tools.tensors.sources import Source, row_spans

from ..mapping.blocks.attention import rope_permutation
from ..mapping.builder import Feed
from . import yarn
from .contents import Tensor, contents_of_file
from .differences import Mismatch
from .distances import Distance, distances
from .hadamard import rotation_differences
from .keys import architecture_difference, key_differences
from .pairing import Pair, paired
from .tags import tag_differences
from .transform import RECORD_KEY, balanced_scalings, feeds_in_file, replayed, scale_differences
from .values import relative_error, value_differences


@dataclass(frozen=True)
class ExpectedFile:
    """What a right file holds."""

    metadata: Metadata
    tensors: Mapping[str, Tensor]
    trained_length: int | None = None  # the context length in the source's config
    feeds: Sequence[Feed] | None = None  # as its family declares them; None if the source is a GGUF file


@dataclass(frozen=True)
class Findings:
    """The differences of a file from its source."""

    differences: list[Mismatch]
    squared_error: float  # relative, averaged over all weights, and no more than their types explain


def compare_structure(model: GgufModel, original: ExpectedFile, threads: int | None) -> Findings:
    """Account for every hyperparameter and every tensor of a file, reading all the values of both sides."""
    keys, tensors = effective_hyperparameters(model.metadata), contents_of_file(model)
    if yarn.TABLE in original.tensors and yarn.TABLE not in tensors and (equivalent := yarn.as_table(keys)):
        keys, tensors[yarn.TABLE] = equivalent
    if foreign := architecture_difference(model.metadata, original.metadata):
        differences = [foreign]
    else:
        wanted_keys = effective_hyperparameters(original.metadata)
        if pooling.is_unpooled(original.metadata) and keys.get(pooling.KEY) in pooling.TYPES.values():
            wanted_keys = {**wanted_keys, pooling.KEY: keys[pooling.KEY]}  # the source leaves that to its user
        differences = list(key_differences(model.metadata, keys, wanted_keys, original.trained_length))
    pairs, unpaired = paired(tensors, original.tensors, original.metadata)
    pairs, of_transform = _transformed(model.metadata, original, pairs)
    differences += unpaired + of_transform
    for name, pair in list(pairs.items()):
        if not math.prod(pair.found.source.shape):
            del pairs[name]
        elif not all(side.type is None or can_decode(side.type) for side in (pair.found, pair.expected)):
            differences += _undecodable_differences(name, pairs.pop(name))
    measured = distances(pairs, threads)
    if architecture_of(original.metadata).has_no_rope:
        measured |= _in_llamas_order(pairs, measured, original.metadata, threads)

    squared_error_sum, weights = 0.0, 0
    for name, pair in pairs.items():
        differences += value_differences(name, pair, measured[name])
        count, kind = math.prod(pair.found.source.shape), pair.found.type
        assert kind
        squared_error_sum += min(usual_error(kind), relative_error(measured[name])) ** 2 * count
        weights += count
    differences += tag_differences(pairs, measured, file_has_tags=PREC_A4_KEY in model.metadata)
    return Findings(differences, squared_error_sum / max(weights, 1))


def _transformed(
    found: Metadata, original: ExpectedFile, pairs: dict[str, Pair]
) -> tuple[dict[str, Pair], list[Mismatch]]:
    """The pairs with the file's recorded transform replayed on the source's side, and where that is no equivalence."""
    try:
        expected, pairs, record = replayed(found, original.metadata, pairs)
    except Error as error:
        return pairs, [Mismatch((RECORD_KEY,), str(error))]
    differences = list(rotation_differences(found, expected, pairs))
    if record.scalings:
        feeds = feeds_in_file(original.metadata, original.tensors) if original.feeds is None else original.feeds
        balanced = balanced_scalings(record.scalings, feeds, original.tensors)
        differences += scale_differences(record.scalings, balanced, pairs, is_complete=original.feeds is not None)
    return pairs, differences


def _undecodable_differences(name: str, pair: Pair) -> list[Mismatch]:
    """A tensor of integers must hold the very same bytes."""
    found, expected = pair.found.source, pair.expected.source
    if pair.found.type == pair.expected.type:
        if _have_same_bytes(found, expected):
            return []
        return [Mismatch((name,), f"{name} is not the source's.")]
    return [Mismatch((name,), f"{name} is {found.stored_as}, where the source has {expected.stored_as}.")]


def _have_same_bytes(found: Source, expected: Source) -> bool:
    if found.row_length != expected.row_length:  # a small tensor with an axis of length 1 in another place
        return found.blocks(0, found.rows).tobytes() == expected.blocks(0, expected.rows).tobytes()
    return all(found.blocks(*span).tobytes() == expected.blocks(*span).tobytes() for span in row_spans(found, F32))


def _in_llamas_order(
    pairs: Mapping[str, Pair], measured: Mapping[str, Distance], metadata: Metadata, threads: int | None
) -> dict[str, Distance]:
    """With no RoPE, the rows of Q and K may both be reordered as for a Llama. Gives the distances where they are."""
    head_size = hyperparameter(metadata, "attention.key_length")
    closer: dict[str, Distance] = {}
    for layer in {layer_of(name) for name in pairs if name.endswith("attn_q.weight")}:
        reordered = {}
        for name in (f"blk.{layer}.attn_q.weight", f"blk.{layer}.attn_k.weight"):
            if name in pairs and relative_error(measured[name]) > 1:
                expected = pairs[name].expected
                order = rope_permutation(expected.source.rows // head_size, head_size)
                reordered[name] = replace(
                    pairs[name], expected=replace(expected, source=take(expected.source, -2, order))
                )
        if len(reordered) == 2:
            closer |= distances(reordered, threads)
    return closer
