"""Leave layers out of a model, and number the others anew."""

import re
from collections import defaultdict
from dataclasses import replace

from gguf_tools.common.errors import Error, some
from gguf_tools.container.values import Kind, Metadata, array, scalar
from gguf_tools.planning.model_spec import ModelSpec
from gguf_tools.runtimes.architectures import architecture_name, architecture_of, hyperparameter
from gguf_tools.runtimes.hyperparameters import effective_hyperparameters
from gguf_tools.runtimes.precision import read_tags, write_tags
from gguf_tools.runtimes.transform_record import with_record_renamed
from gguf_tools.tensors.names import layer_of, renumbered, without_layer

_ABOUT_LAYERS = re.compile(r"(?<!nextn_predict)[._]layers$|layer_(count|ids|index|indices)|\.loop\.")
_PATTERN = "attention.sliding_window_pattern"


def without_layers(spec: ModelSpec, pruned: tuple[int, ...]) -> ModelSpec:
    """The spec with those layers left out. Raises `Error` if llama.cpp would not run the others as it does now."""
    count = hyperparameter(spec.metadata, "block_count")
    if type(count) is not int or not any(layer_of(name) is not None for name in spec.defaults):
        raise Error("The file has no numbered layers. Leave out --prune-layers.")
    if max(pruned) >= count or len(pruned) == count:
        raise Error(f"The model has the layers 0 to {count - 1}. Give some of them to --prune-layers, and not all.")
    _check_independent_layers(spec, count)
    _check_kinds_of_layers(spec, pruned, count)
    _check_layers_by_number(spec.metadata, pruned, count)
    metadata = _keys_without(spec.metadata, pruned, count)
    metadata |= _keys_in_place_of_rules(spec.metadata, metadata, pruned)
    old_names = renumbered({name: name for name in spec.defaults}, pruned)
    metadata = with_record_renamed(metadata, {old: new for new, old in old_names.items()})
    weights = {
        name: replace(weight, scales=tuple(renumbered(dict.fromkeys(weight.scales), pruned)))
        for name, weight in renumbered(spec.weights, pruned).items()
    }
    return replace(
        spec,
        metadata=metadata,
        tensors=[replace(tensor, name=name) for name, tensor in renumbered(spec.defaults, pruned).items()],
        weights=weights,
        part_of=spec.part_of and renumbered(spec.part_of, pruned),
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
    others = ("general.", "tokenizer.", "prism.", "hf2gguf.")
    return [
        key
        for key, it in metadata.items()
        if it.length == count and not key.startswith(others) and "sections" not in key
    ]


def _check_independent_layers(spec: ModelSpec, count: int) -> None:
    """Some models tie layers together, as by shared keys or by an embedding with a slice for each."""
    ties = [name for name in spec.defaults if name.startswith("per_layer_")]
    ties += [
        key
        for key, value in spec.metadata.items()
        if key.startswith(f"{architecture_name(spec.metadata)}.") and _ABOUT_LAYERS.search(key)
        if key not in _lists_by_layer(spec.metadata, count) and value.decode()
    ]
    if ties:
        raise Error(f"The layers of this model depend on each other, as {ties[0]} shows. Leave out --prune-layers.")


def _check_kinds_of_layers(spec: ModelSpec, pruned: tuple[int, ...], count: int) -> None:
    """llama.cpp aborts if a model lacks one of its kinds of cache. With no list, it takes a layer's kind by number."""
    weights: dict[int | None, set[str]] = defaultdict(set)
    for name in spec.defaults:
        if name.endswith(".weight"):
            weights[layer_of(name)].add(without_layer(name))
    lists = [spec.metadata[key].decode() for key in _lists_by_layer(spec.metadata, count)]
    slides = _sliding_layers(spec.metadata, count)
    kinds = [
        (frozenset(it for it in weights[layer] if "ffn" not in it), *(bool(each[layer]) for each in (*lists, slides)))
        for layer in range(count)
    ]
    first = hyperparameter(spec.metadata, "leading_dense_block_count") or 0
    end = count - (hyperparameter(spec.metadata, "nextn_predict_layers") or 0)
    if set(kinds[:end]) - {kinds[layer] for layer in range(end) if layer not in pruned}:
        raise Error("llama.cpp needs a layer of each kind that the model has. Prune fewer layers, or others.")
    staying = [layer for layer in range(first, end) if layer not in pruned]
    moved = [str(layer) for place, layer in enumerate(staying, first) if weights[layer] != weights[place]]
    if moved and not lists:
        raise Error(
            f"Pruning would move the layers {some(moved)} to where llama.cpp expects another kind of layer. "
            "Prune whole repeats of the model's pattern, or its last layers."
        )


def _check_layers_by_number(metadata: Metadata, pruned: tuple[int, ...], count: int) -> None:
    """Raise `Error` where llama.cpp goes by a layer's number or by the depth, and reads no key in its place."""
    name, depth = architecture_name(metadata), count - (hyperparameter(metadata, "nextn_predict_layers") or 0)
    staying = [layer for layer in range(depth) if layer not in pruned]
    architecture = architecture_of(metadata)
    special = set(architecture.special_depths) & {depth, len(staying)}
    if hyperparameter(metadata, "attention.q_lora_rank"):
        special |= set(architecture.depths_without_q_lora) & {len(staying)}
    if special and len(staying) != depth:
        raise Error(
            f"llama.cpp runs a {name} of {min(special)} layers otherwise than one of another depth, so the layers "
            "that stay would compute something else. Prune another number of layers, or none."
        )
    window = hyperparameter(metadata, "attention.sliding_window")
    if architecture.no_rope_period and not (architecture.no_rope_needs_window and window == 0):
        moved = [layer for place, layer in enumerate(staying) if (layer - place) % architecture.no_rope_period]
    elif window and not architecture.is_recorded and not _is_listed(metadata):  # its rule is not known
        moved = [layer for place, layer in enumerate(staying) if layer != place]
    else:
        moved = []
    if moved:
        raise Error(
            f"Pruning would move the layers {some(map(str, moved))} to where llama.cpp may expect another kind of "
            "layer. Prune whole repeats of the model's pattern, or its last layers."
        )


def _keys_in_place_of_rules(before: Metadata, after: Metadata, pruned: tuple[int, ...]) -> Metadata:
    """The keys that say what llama.cpp went by numbers for, where the new numbers would mislead it."""
    name, count, keys = architecture_name(before), hyperparameter(before, "block_count"), {}
    slides = [it for layer, it in enumerate(_sliding_layers(before, count)) if layer not in pruned]
    if slides != _sliding_layers(after, len(slides)):
        keys[f"{name}.{_PATTERN}"] = array(Kind.BOOL, slides)
    if architecture_of(before).depths_without_q_lora and hyperparameter(before, "attention.q_lora_rank") is None:
        keys[f"{name}.attention.q_lora_rank"] = scalar(Kind.UINT32, 0)
    return keys


def _sliding_layers(metadata: Metadata, count: int) -> list[bool]:
    """Whether llama.cpp gives each layer a sliding window by its number. None does so, if the file lists them."""
    if architecture_of(metadata).sliding_layers is None or _is_listed(metadata):
        return [False] * count
    pattern = effective_hyperparameters(metadata).get(_PATTERN, False)
    return (pattern + [False] * count)[:count] if isinstance(pattern, list) else [bool(pattern)] * count


def _is_listed(metadata: Metadata) -> bool:
    return isinstance(hyperparameter(metadata, _PATTERN), list)
