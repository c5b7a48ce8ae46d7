"""Find the source's counterpart of each tensor of a file. Converters may lay one model out in several ways."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gguf_tools.common.errors import some
from gguf_tools.container.values import Metadata
from gguf_tools.runtimes.architectures import hyperparameter
from gguf_tools.tensors.names import FUSED, KV_SCALE_SUFFIXES, OUTPUT, TOKEN_EMBEDDING, layer_of, without_layer
from gguf_tools.tensors.operations import take

from .contents import Tensor
from .differences import Mismatch


@dataclass(frozen=True)
class Pair:
    """A tensor of the file, and the source's of the same shape."""

    found: Tensor
    expected: Tensor
    block_size: int = 1  # of the Hadamard rotation that was replayed on the source's


def paired(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], metadata: Metadata
) -> tuple[dict[str, Pair], list[Mismatch]]:
    """The pairs by name, and the tensors that are missing, extra or of another shape. `metadata` is the source's."""
    found, expected = _apart(found, expected), _apart(expected, found)
    if OUTPUT in found and OUTPUT not in expected and TOKEN_EMBEDDING in expected:
        expected[OUTPUT] = expected[TOKEN_EMBEDDING]  # a tied head may be written again
    differences = []
    for subject, names in _optional_parts(expected, metadata):
        if names and not found.keys() & names:
            differences.append(Mismatch(tuple(names), f"The file leaves out {subject}.", is_fault=False))
            expected = {name: tensor for name, tensor in expected.items() if name not in names}
    pairs = {}
    for name in expected | found:
        if name not in found:
            differences.append(Mismatch((name,), f"{name} is missing."))
        elif name not in expected:
            differences.append(Mismatch((name,), f"{name} is extra: the source has no such tensor."))
        elif _size(found[name]) != _size(expected[name]):
            shape, wanted = list(found[name].source.shape), list(expected[name].source.shape)
            differences.append(Mismatch((name,), f"{name} has the shape {shape}, where the source gives {wanted}."))
        else:
            pairs[name] = Pair(found[name], expected[name])
    return pairs, differences


def _size(tensor: Tensor) -> list[int]:
    """Axes of length 1 do not count: llama.cpp itself refuses a file that has them in the wrong place."""
    return [length for length in tensor.source.shape if length != 1]


def _optional_parts(expected: Mapping[str, Tensor], metadata: Metadata) -> Iterator[tuple[str, list[str]]]:
    """What a file may lack, provided that it lacks all of it, since the logits do not depend on it."""
    mtp_layers = hyperparameter(metadata, "nextn_predict_layers")
    if mtp_layers:
        first = hyperparameter(metadata, "block_count") - mtp_layers
        in_mtp = [name for name in expected if (layer_of(name) or 0) >= first]
        yield f"the MTP layers ({some(in_mtp, 1)})", in_mtp
    cache_scales = [name for name in expected if name.endswith(KV_SCALE_SUFFIXES)]
    yield "the scales for an FP8 KV cache", cache_scales
    if (table := expected.get("token_types.weight")) and not table.source.floats(0, table.source.rows).any():
        yield "a table of token types that is all zeros, which only Ollama needs", ["token_types.weight"]


def _apart(tensors: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with those cut up that the other side holds in parts."""
    result: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        result |= _parts_of(name, tensor, other) or {name: tensor}
    return result


def _parts_of(name: str, tensor: Tensor, other: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    module, _, suffix = without_layer(name).rpartition(".")
    if module not in FUSED or name in other or suffix not in ("weight", "bias"):
        return None
    names = [f"blk.{layer_of(name)}.{part}.{suffix}" for part in FUSED[module]]
    axis = -2 if suffix == "weight" else -1
    if not all(part in other for part in names) or len(tensor.source.shape) < -axis:
        return None
    lengths = [other[part].source.shape[axis] for part in names]
    if sum(lengths) != tensor.source.shape[axis]:
        return None
    rows = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return {part: replace(tensor, source=take(tensor.source, axis, at)) for part, at in zip(names, rows, strict=True)}
