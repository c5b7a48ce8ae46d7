"""Account for every key of a quantization config, so that none that changes the computation passes unseen."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from gguf_tools.common.diagnostics import Diagnostic, major_difference
from gguf_tools.common.errors import Error, some

_ROTATES = "rotates activations at run time, which llama.cpp cannot do"
# Refused wherever they are set, in any format that does not list them as read.
_CHANGE_THE_COMPUTATION = {
    "rotation": _ROTATES,  # GPTQModel
    "krot": _ROTATES,  # ParoQuant
    "rotation_config": _ROTATES,  # auto-round
    "rotation_configs": _ROTATES,
    "hadamard_config": _ROTATES,
    "spinquant_config": _ROTATES,
    "transform_config": _ROTATES,
    "adapter": "adds a low-rank correction from another file",  # GPTQModel's EoRA
    "has_zero_point": "adds zero points in a layout that is not supported",  # ModelOpt
    "weight_scale_semantics": "gives the scales another meaning",  # GPTQModel's FP8
}


def keys(names: str, *, under: str = "") -> frozenset[str]:
    """The keys in `names`, which are separated by spaces, as dotted paths below `under`.

    In a path, `*` stands for a name that the producer chooses. A listed key covers all that is nested in it.
    """
    return frozenset(f"{under}.{name}" if under else name for name in names.split())


_NUMBERS = """num_bits type symmetric strategy group_size block_structure actorder dynamic observer observer_kwargs
    scale_dtype zp_dtype"""
# compressed-tensors' groups, which ModelOpt writes too.
CONFIG_GROUPS = (
    keys("targets format", under="config_groups.*")
    | keys(_NUMBERS, under="config_groups.*.weights")
    | keys(_NUMBERS, under="config_groups.*.input_activations")
    | keys(_NUMBERS, under="config_groups.*.output_activations")
    | keys(_NUMBERS, under="kv_cache_scheme")
)


def check_keys(configs: Collection[Mapping[str, Any]], known: frozenset[str]) -> list[Diagnostic]:
    """Give a major difference if keys outside `known` are set. Raises `Error` for one that changes the computation."""
    unknown: dict[str, Any] = {}
    for config in configs:
        unknown.update(_unknown(config, known, ""))
    for path, value in list(unknown.items()):
        effect = _CHANGE_THE_COMPUTATION.get(path.rpartition(".")[2])
        if effect and value:
            raise Error(
                f"The quantization config sets {path:.80}, which {effect}. "
                "Convert the model that it was quantized from."
            )
        if effect:  # it is switched off
            del unknown[path]
    if not unknown:
        return []
    listing = some((f"{path:.80}" for path in unknown), 8)
    text = (
        f"The quantization config has settings that are unknown, and so not applied: {listing}. They may change every "
        "quantized weight, and only the producer's own runtime can show by how much."
    )
    return [major_difference("unknown-quantization-key", listing, text)]


def _unknown(config: Mapping[str, Any], known: frozenset[str], parent: str) -> Iterator[tuple[str, Any]]:
    """The path and value of each key that has a value and is not known. `parent` is empty, or ends in a dot."""
    parents = {path.rpartition(".")[0] for path in known}
    has_free_names = any(path.startswith(f"{parent}*.") for path in known)
    for name, value in config.items():
        path = parent + ("*" if has_free_names else name)
        if path in known or value in (None, {}, []):
            continue
        holds_known_keys = any(f"{each}.".startswith(f"{path}.") for each in parents)
        if not holds_known_keys:
            yield path, value
        elif isinstance(value, dict):
            yield from _unknown(value, known, f"{path}.")
