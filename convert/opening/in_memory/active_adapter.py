"""The adapters that a model computes with now, as one adapter in the form that PEFT saves."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from gguf_tools.common.errors import Error

from ...checkpoint.names import canonical
from ...lora.kinds import ACTIVATED, MERGE_IN_PEFT, UNMERGEABLE_METHODS, method_of, refuse_other_kinds
from ...lora.variants import MAGNITUDES, TOKEN_ROWS
from .modules import HeldModel, Part
from .tensors import LazyTensor

_SHARED_SETTINGS = ("r", "lora_alpha", "peft_version", "use_dora", "modules_to_save", ACTIVATED)


@dataclass
class ActiveAdapter:
    """The content of an adapter's two files."""

    config: dict[str, Any]
    tensors: dict[str, LazyTensor] = field(default_factory=dict)


def active_adapter(held: HeldModel, *, is_kept_apart: bool) -> ActiveAdapter | None:
    """What the adapters add to the model's own weights; None if nothing. Raises `Error` for a kind that is refused.

    With `is_kept_apart`, it is what they add to the base, and so has those too that PEFT has merged for now.
    """
    configs = {name: _as_saved(config) for name, config in held.adapter_configs.items()}
    layers = [(part, names) for part in held.parts if (names := _adapters_of(part, is_kept_apart))]
    used = dict.fromkeys(name for _, names in layers for name in names)
    for name, config in configs.items():
        if name in used or method_of(config) in UNMERGEABLE_METHODS:  # those need have no layers
            refuse_other_kinds(config, is_kept_apart=is_kept_apart, is_loaded=True)
    if not layers:
        return None
    if unknown := [name for name in used if name not in configs]:
        raise Error(f"The model has no peft_config for its adapter '{unknown[0]}'. Give the model that PEFT returned.")
    if len(used) > 1 and any(configs[name].get("use_dora") or configs[name].get(ACTIVATED) for name in used):
        raise Error(
            f"The adapters {', '.join(used)} are all active, but a DoRA or an activated LoRA adds up with no other. "
            "Choose one with set_adapter()."
        )
    first = configs[next(iter(used))]
    adapter = ActiveAdapter({key: first[key] for key in _SHARED_SETTINGS if first.get(key) is not None})
    adapter.config["ensure_weight_tying"] = all(configs[name].get("ensure_weight_tying") for name in used)
    _add_trained_tokens(adapter, held, [each for each in layers if TOKEN_ROWS in each[0].module._modules])
    _add_pairs(adapter, held, [each for each in layers if TOKEN_ROWS not in each[0].module._modules])
    if is_kept_apart:
        trains_biases = any(configs[name].get("bias", "none") != "none" for name in used)
        adapter.tensors |= _whole_tensors(held, trains_biases=trains_biases)
    return adapter


def _as_saved(config: Any) -> dict[str, Any]:
    """With its enums as their names."""
    content: dict[str, Any] = json.loads(json.dumps(config.to_dict(), default=str))
    return content


def _adapters_of(part: Part, is_kept_apart: bool) -> list[str]:
    """The adapters that a layer's `forward` would apply. Once any is merged, it applies none."""
    if not part.is_adapted:
        return []
    layer = part.module
    if layer.merged and is_kept_apart:
        return list(layer.merged_adapters)
    if layer.merged and layer.disable_adapters:
        raise Error("The adapters are disabled, but still merged into the weights. Call unmerge_adapter() first.")
    if layer.merged or layer.disable_adapters:
        return []
    has_own = {name for kind in layer.adapter_layer_names for name in getattr(layer, kind, ())}
    return [name for name in layer.active_adapters if name in has_own]


def _add_trained_tokens(adapter: ActiveAdapter, held: HeldModel, layers: list[tuple[Part, list[str]]]) -> None:
    indices: dict[str, list[int]] = {"lm_head": []}  # a tied head shares the embedding's only if it is listed
    for part, names in layers:
        rows = [_parameter(held, part, f"{TOKEN_ROWS}.{name}").values() for name in names]
        adapter.tensors[f"{part.name}.{TOKEN_ROWS}"] = LazyTensor.of(torch.cat([it.cpu() for it in rows]))
        indices[canonical(part.name)] = [int(it) for name in names for it in part.module.token_indices[name]]
    if layers:
        adapter.config["trainable_token_indices"] = indices


def _add_pairs(adapter: ActiveAdapter, held: HeldModel, layers: list[tuple[Part, list[str]]]) -> None:
    """Ranks and strengths are taken from the layers, where they may have been changed since the config was made."""
    ranks, alphas, parameters = defaultdict(list), defaultdict(list), []
    for part, names in layers:
        layer, module, target = part.module, part.name, part.name
        if parameter := getattr(layer, "parameter_name", None):
            if parameter != "weight" and not module.endswith(".experts"):
                raise Error(f"The adapter changes the parameter {module}.{parameter}. {MERGE_IN_PEFT}")
            target = f"{module}.{parameter}"
            parameters.append(target)
            module += ".base_layer" * parameter.endswith("up_proj")  # `lora/experts.py` tells them apart so
        is_embedding = names[0] in layer.lora_embedding_A
        forms = ("lora_embedding_A{}", "lora_embedding_B{}") if is_embedding else ("lora_A{}.weight", "lora_B{}.weight")
        a, b = ([_parameter(held, part, form.format(f".{name}")) for name in names] for form in forms)
        strengths = [float(layer.scaling[name]) for name in names]
        pair = (a[0], b[0]) if len(names) == 1 else _summed(a, b, strengths, getattr(layer, "num_experts", 1))
        adapter.tensors |= {f"{module}.{form.format('')}": it for form, it in zip(forms, pair, strict=True)}
        if adapter.config.get("use_dora"):
            adapter.tensors[f"{module}.{MAGNITUDES}"] = _parameter(held, part, f"{MAGNITUDES}.{names[0]}.weight")
        rank = sum(layer.r[name] for name in names)
        ranks[rank].append(target)
        alphas[rank * (strengths[0] if len(names) == 1 else 1.0)].append(target)
    adapter.config |= {"rank_pattern": _patterns(ranks), "alpha_pattern": _patterns(alphas)}
    adapter.config["target_parameters"] = parameters


def _summed(
    a: list[LazyTensor], b: list[LazyTensor], strengths: list[float], experts: int
) -> tuple[LazyTensor, LazyTensor]:
    """One pair of strength 1 whose product is the sum of these pairs'. Each expert's rows of A stay together."""
    downs = [torch.unflatten(it.values().cpu().float(), 0, (experts, -1)) for it in a]
    ups = [it.values().cpu().float() * strength for it, strength in zip(b, strengths, strict=True)]
    return LazyTensor.of(torch.cat(downs, 1).flatten(0, 1)), LazyTensor.of(torch.cat(ups, 1))


def _patterns(targets_by_value: dict[Any, list[str]]) -> dict[str, Any]:
    """As in `rank_pattern`. The commonest value comes last, for all other modules."""
    values = sorted(targets_by_value, key=lambda value: len(targets_by_value[value]))
    patterns = ["|".join(f"^{re.escape(canonical(it))}" for it in targets_by_value[value]) for value in values[:-1]]
    return dict(zip([*patterns, ".*"], values, strict=False))


def _parameter(held: HeldModel, part: Part, name: str) -> LazyTensor:
    return held.tensor(part.module.get_parameter(name), f"{part.path}.{name}")


def _whole_tensors(held: HeldModel, *, trains_biases: bool) -> dict[str, LazyTensor]:
    """The model's own parameters that are trained beside the adapter."""
    return {
        f"{part.name}.{name}": LazyTensor.of(parameter)
        for part in held.parts
        if not part.is_wrapper
        for name, parameter in part.module.named_parameters(recurse=False)
        if part.is_replaced or parameter.requires_grad or (trains_biases and name == "bias")
    }
