"""Give a model the types and the activation precision that a ModelOpt `quantized_layers` map asks for."""

import contextlib
import fnmatch
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf_tools.common.errors import Error, nearest, raise_all, some
from gguf_tools.container import types
from gguf_tools.container.types import GgmlType
from gguf_tools.planning.choose_types import choose_types
from gguf_tools.planning.global_scales import takes_scale
from gguf_tools.planning.model_spec import ModelSpec
from gguf_tools.planning.named_types import HEADS, TypeRequest, by_flag, named_requests
from gguf_tools.planning.output_spec import OutputSpec
from gguf_tools.planning.reasons import Cause, Reason
from gguf_tools.storage.documents import read_object, validated
from gguf_tools.storage.inputs import InputFile
from gguf_tools.tensors.names import is_embedding

from ..checkpoint.inventory import read_tensors
from ..checkpoint.names import canonical, lineage, spellings
from ..formats.modelopt import Quantization
from ..opening.mapped import MappedModel
from .algorithms import ALGORITHMS, MIXED, Precision
from .modules import modules_by_weight

_FLAG = "--quantized-layers"
_FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_OF_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate_proj|up_proj|down_proj)")
_NOT_IN_A_TEXT_MODEL = re.compile(r"(mtp|\w*(vision|visual|audio|projector)\w*)(\.|$)")


class LayerMap:
    """hf_quant_config.json, a config.json with a `quantization_config`, or the map alone. Raises `Error` otherwise."""

    def __init__(self, path: Path) -> None:
        self.path = path
        config = validated(Quantization, _quantization_in(read_object(InputFile.at(path))), str(path))
        layers = config.quantized_layers or {}
        self._spelled = {canonical(name): name for name in layers}
        self._entries = {canonical(name): self._algorithm(layer.quant_algo) for name, layer in layers.items()}
        self._default = self._algorithm(config.quant_algo)
        excluded = config.exclude_modules or []
        self._excluded = {canonical(name) for name in excluded}
        self._globs = re.compile("|".join(fnmatch.translate(name) for name in excluded if "*" in name) or "(?!)")
        if not (self._default or any(self._entries.values())):
            raise Error(f"{path} has no quantized_layers and no quant_algo. Give {_FLAG} a hf_quant_config.json.")

    def _algorithm(self, name: str | None) -> Precision | None:
        if not name or name.upper() in ("NONE", MIXED):
            return None
        if name.upper() not in ALGORITHMS:
            near = nearest(name.upper(), ALGORITHMS)
            raise Error(f"{self.path} has the algorithm '{name:.80}', which no GGUF type stands for. Try {near}.")
        return ALGORITHMS[name.upper()]

    def of(self, module: str, *, is_linear: bool) -> Precision | None:
        """That of the nearest entry, or else `quant_algo`. An embedding takes only an entry of its own."""
        names = _covering(canonical(module))
        entry = next((name for name in (names if is_linear else names[:1]) if name in self._entries), None)
        if entry is not None:
            return self._entries[entry]
        if not (is_linear and self._default) or not self._excluded.isdisjoint(names[:-1]):
            return None
        return None if any(map(self._globs.match, spellings(module))) else self._default

    def entries_outside(self, modules: Collection[str]) -> dict[str, str]:
        """The entries that cover none of these, by their canonical names."""
        known = {name for module in modules for name in _covering(canonical(module))}
        return {key: name for key, name in self._spelled.items() if key not in known}


def _quantization_in(content: dict[str, Any]) -> object:
    if content and all(isinstance(it, dict) and "quant_algo" in it for it in content.values()):
        is_map = content.keys().isdisjoint({"quantization", "quantization_config"})
        content = {"quantized_layers": content} if is_map else content
    return content.get("quantization") or content.get("quantization_config") or content


def _covering(module: str) -> list[str]:
    """The entries that may decide for a module, nearest first. An expert's may be that of the fused experts."""
    names = lineage(module)
    if match := _OF_ONE_EXPERT.fullmatch(module):
        names.insert(2, next(f"{match[1]}.{whole}" for whole, parts in _FUSED_EXPERTS.items() if match[2] in parts))
    return names


def _by_expert(weight: str, module: str, experts: int) -> Iterator[str]:
    """A module, or for fused experts the modules that they are in a checkpoint that stores each by itself."""
    parent, _, last = module.rpartition(".")
    if not (parent.endswith(".experts") and last in _FUSED_EXPERTS):
        yield module
        return
    own = [part for part in _FUSED_EXPERTS[last] if f".ffn_{part.removesuffix('_proj')}_exps." in weight]
    yield from (f"{parent}.{expert}.{part}" for expert in range(experts) for part in own or _FUSED_EXPERTS[last])


def with_layer_map(
    output: OutputSpec, layer_map: LayerMap, spec: ModelSpec, mapped: MappedModel, *, is_rebuilt: bool
) -> OutputSpec:
    """The output with the types and tags of its map, in place of that option. Other options for tensors win.

    Raises `Error` for an entry that matches no module, and if one weight would need several types.
    """
    options = output.types.replace(quantized_layers=None)
    modules = {
        name: [each for module in own for each in _by_expert(name, module, spec.defaults[name].source.matrices)]
        for name, own in modules_by_weight(mapped, spec.pruned_layers).items()
        if name in spec.defaults
    }
    problems = _unmatched(layer_map, mapped, modules, is_rebuilt=is_rebuilt)
    named = {*named_requests(spec.with_warnings([]), options), *(HEADS if options.leave_output_tensor else ())}
    assigned, allows_a4 = {}, {}
    for name in (name for name in spec.weights if name in modules and name not in named):
        algorithms = {layer_map.of(module, is_linear=not is_embedding(name)) for module in modules[name]}
        kinds = {it and it.type for it in algorithms}
        if len(kinds) > 1:
            listed = some(sorted(kind.name if kind else "unquantized" for kind in kinds))
            problems.append(f"{name} is one tensor, and the map makes its parts {listed}. Give it a --tensor-type.")
        elif kind := kinds.pop():
            assigned[name], allows_a4[name] = _request(spec, name, kind), all(it and it.a4 for it in algorithms)
    raise_all(str(layer_map.path), problems)
    output = replace(output, types=options, assigned=assigned | dict(output.assigned))
    if options.picks_a4:
        return output
    tensors = spec.defaults | choose_types(spec.with_warnings([]), output, has_importance=True)
    own = output.keys.prec_a4
    tags = {name: it for name, it in allows_a4.items() if tensors[name].type.is_fp4 and name not in own}
    return replace(output, keys=output.keys.replace(prec_a4={**tags, **own}))


def _request(spec: ModelSpec, name: str, kind: GgmlType) -> TypeRequest:
    if kind == types.NVFP4 and spec.defaults[name].type != kind and not takes_scale(spec, name):
        return TypeRequest(types.Q8_0, Reason(Cause.NO_SCALE, (kind.name,)))
    return by_flag(kind, _FLAG)


def _unmatched(
    layer_map: LayerMap, mapped: MappedModel, modules: Mapping[str, list[str]], *, is_rebuilt: bool
) -> list[str]:
    """An entry may name a tied head, or a part that this file leaves out, such as a vision tower."""
    known = ["lm_head", *mapped.source.taken, *(module for own in modules.values() for module in own)]
    unknown = layer_map.entries_outside(known)
    if is_rebuilt:
        unknown = {key: name for key, name in unknown.items() if not _NOT_IN_A_TEXT_MODEL.match(key)}
    elif unknown:
        with contextlib.suppress(Error):  # an adapter's folder has no such files
            unknown = layer_map.entries_outside([*known, *(it.name for it in read_tensors(mapped.source.folder, []))])
    if not unknown:
        return []
    return [f"{_FLAG} names {some(unknown.values(), 8)}, which this model lacks. Give a map of the same model."]
