"""Leave layers out of a model, and number the others anew."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from ..common.errors import Error, some
from ..container.values import Metadata, array, scalar
from ..runtimes.architectures import architecture_name, hyperparameter
from ..runtimes.precision import read_tags, write_tags
from ..tensors.names import layer_of, without_layer
from .draft import Draft

T = TypeVar("T")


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
    metadata = _keys_without(draft.metadata, pruned, count)
    _check_kinds_of_layers(draft, metadata, pruned, count)
    warnings = list(draft.warnings)
    pattern = hyperparameter(metadata, "attention.sliding_window_pattern")
    if hyperparameter(metadata, "attention.sliding_window") and not isinstance(pattern, list):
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
    counted = {
        "block_count": range(count),
        "leading_dense_block_count": range(hyperparameter(metadata, "leading_dense_block_count") or 0),
        "nextn_predict_layers": range(count - (hyperparameter(metadata, "nextn_predict_layers") or 0), count),
    }
    for key, value in metadata.items():
        if layers := counted.get(key.removeprefix(prefix)):
            keys[key] = scalar(value.kind, sum(layer not in pruned for layer in layers))
        elif key.startswith(prefix) and value.length == count and "sections" not in key:  # those are RoPE's
            keys[key] = array(value.item_kind, [it for layer, it in enumerate(value.decode()) if layer not in pruned])
    write_tags(keys, renumbered(read_tags(metadata), pruned))
    return keys


def _check_kinds_of_layers(draft: Draft, metadata: Metadata, pruned: tuple[int, ...], count: int) -> None:
    """Unless a key says which layer is of which kind, llama.cpp goes by the number, as in "every fourth"."""
    changed = [key for key, value in metadata.items() if value != draft.metadata.get(key)]
    if any(metadata[key].length and not key.startswith("general.") for key in changed):
        return
    kinds: dict[int | None, set[str]] = defaultdict(set)
    for name in draft.defaults:
        if name.endswith(".weight"):
            kinds[layer_of(name)].add(without_layer(name))
    first = hyperparameter(draft.metadata, "leading_dense_block_count") or 0
    end = count - (hyperparameter(draft.metadata, "nextn_predict_layers") or 0)
    staying = [layer for layer in range(first, end) if layer not in pruned]
    if moved := [str(layer) for place, layer in enumerate(staying, first) if kinds[layer] != kinds[place]]:
        raise Error(
            f"Pruning would move the layers {some(moved)} to where llama.cpp expects another kind of layer. "
            "Prune whole repeats of the model's pattern, or its last layers."
        )
