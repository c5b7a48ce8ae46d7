"""Leave layers out of a model, and number the others anew."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from ..common.errors import Error, some
from ..container.values import Metadata, array, scalar
from ..runtimes.architectures import architecture_name, architecture_of, hyperparameter
from ..runtimes.precision import read_tags, write_tags
from ..tensors.names import layer_of, without_layer
from .draft import Draft

T = TypeVar("T")
_ABOUT_LAYERS = re.compile(r"(?<!nextn_predict)[._]layers$|layer_(count|ids|index|indices)|\.loop\.")
_LONGEST_PATTERN = 6  # Gemma 3 has five layers with a window for each without


def renumbered(by_name: Mapping[str, T], pruned: Collection[int]) -> dict[str, T]:
    """The entries for the tensors that stay, under their new names."""
    return {new: item for name, item in by_name.items() if (new := _new_name(name, pruned))}


def _new_name(name: str, pruned: Collection[int]) -> str | None:
    layer = layer_of(name)
    if layer is None:
        return name
    return None if layer in pruned else f"blk.{layer - sum(each < layer for each in pruned)}.{without_layer(name)}"


def without_layers(draft: Draft, pruned: tuple[int, ...]) -> Draft:
    """The draft with those layers left out. Raises `Error` if llama.cpp would not load what is left."""
    count = hyperparameter(draft.metadata, "block_count")
    if type(count) is not int or not any(layer_of(name) is not None for name in draft.defaults):
        raise Error("The file has no numbered layers. Leave out --prune-layers.")
    if max(pruned) >= count or len(pruned) == count:
        raise Error(f"The model has the layers 0 to {count - 1}. Give some of them to --prune-layers, and not all.")
    _check_independent_layers(draft, count)
    _check_kinds_of_layers(draft, pruned, count)
    metadata = _keys_without(draft.metadata, pruned, count)
    warnings = list(draft.warnings)
    if _has_windows_by_number(metadata):
        warnings.append("llama.cpp gives layers a sliding window by their numbers, which pruning changes.")
    weights = {
        name: replace(weight, scales=tuple(renumbered(dict.fromkeys(weight.scales), pruned)))
        for name, weight in renumbered(draft.weights, pruned).items()
    }
    return replace(
        draft,
        metadata=metadata,
        tensors=[replace(tensor, name=name) for name, tensor in renumbered(draft.defaults, pruned).items()],
        weights=weights,
        warnings=warnings,
        part_of=draft.part_of and renumbered(draft.part_of, pruned),
        pruned_layers=pruned,
    )


def _keys_without(metadata: Metadata, pruned: tuple[int, ...], count: int) -> Metadata:
    """Counts of layers shrink, and lists with an entry for each layer lose theirs."""
    prefix, keys = f"{architecture_name(metadata)}.", dict(metadata)
    lists = _lists_by_layer(metadata, count)
    counted = {
        "block_count": range(count),
        "leading_dense_block_count": range(hyperparameter(metadata, "leading_dense_block_count") or 0),
        "nextn_predict_layers": range(count - (hyperparameter(metadata, "nextn_predict_layers") or 0), count),
    }
    for key, value in metadata.items():
        if layers := counted.get(key.removeprefix(prefix)):
            keys[key] = scalar(value.kind, sum(layer not in pruned for layer in layers))
        elif key in lists:
            keys[key] = array(value.item_kind, [it for layer, it in enumerate(value.decode()) if layer not in pruned])
    write_tags(keys, renumbered(read_tags(metadata), pruned))
    return keys


def _lists_by_layer(metadata: Metadata, count: int) -> list[str]:
    """The keys with an entry for each layer. RoPE's sections may be as many by chance."""
    others = ("general.", "tokenizer.")
    return [
        key
        for key, it in metadata.items()
        if it.length == count and not key.startswith(others) and "sections" not in key
    ]


def _check_independent_layers(draft: Draft, count: int) -> None:
    """Some models tie layers together, as by shared keys or by an embedding with a slice for each."""
    ties = [name for name in draft.defaults if name.startswith("per_layer_")]
    ties += [
        key
        for key, value in draft.metadata.items()
        if key.startswith(f"{architecture_name(draft.metadata)}.") and _ABOUT_LAYERS.search(key)
        if key not in _lists_by_layer(draft.metadata, count) and value.decode()
    ]
    if ties:
        raise Error(f"The layers of this model depend on each other, as {ties[0]} shows. Leave out --prune-layers.")


def _check_kinds_of_layers(draft: Draft, pruned: tuple[int, ...], count: int) -> None:
    """llama.cpp aborts if a model lacks one of its kinds of cache. With no list, it takes a layer's kind by number."""
    weights: dict[int | None, set[str]] = defaultdict(set)
    for name in draft.defaults:
        if name.endswith(".weight"):
            weights[layer_of(name)].add(without_layer(name))
    lists = [draft.metadata[key].decode() for key in _lists_by_layer(draft.metadata, count)]
    kinds = [
        (frozenset(name for name in weights[layer] if "ffn" not in name), *(bool(each[layer]) for each in lists))
        for layer in range(count)
    ]
    first = hyperparameter(draft.metadata, "leading_dense_block_count") or 0
    end = count - (hyperparameter(draft.metadata, "nextn_predict_layers") or 0)
    is_too_short = _has_windows_by_number(draft.metadata) and end - len(pruned) < _LONGEST_PATTERN
    if is_too_short or set(kinds[:end]) - {kinds[layer] for layer in range(end) if layer not in pruned}:
        raise Error("llama.cpp needs a layer of each kind that the model has. Prune fewer layers, or others.")
    staying = [layer for layer in range(first, end) if layer not in pruned]
    moved = [str(layer) for place, layer in enumerate(staying, first) if weights[layer] != weights[place]]
    if moved and not lists:
        raise Error(
            f"Pruning would move the layers {some(moved)} to where llama.cpp expects another kind of layer. "
            "Prune whole repeats of the model's pattern, or its last layers."
        )


def _has_windows_by_number(metadata: Metadata) -> bool:
    is_listed = isinstance(hyperparameter(metadata, "attention.sliding_window_pattern"), list)
    window = hyperparameter(metadata, "attention.sliding_window")
    usual_window = architecture_of(metadata).key_defaults.get("attention.sliding_window")
    return bool(usual_window if window is None else window) and not is_listed
