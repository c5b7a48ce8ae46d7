"""NVIDIA ModelOpt. Its config may be in config.json, in hf_quant_config.json, or spread over both."""

import fnmatch
import re
from collections.abc import Collection
from typing import Any

from pydantic import AliasChoices, Field

from gguf_tools.common.errors import Error, nearest, raise_all
from gguf_tools.storage.documents import Document, validated
from gguf_tools.tensors.sources import Source

from ..checkpoint.names import canonical, lineage, spellings
from ..checkpoint.raw import FLOATS
from .base import Format
from .keys import CONFIG_GROUPS, keys
from .modelopt_algorithms import ALGORITHMS, OTHER_NAMES, ModuleScheme, weight_of
from .module import StoredModule

_MIXED = "MIXED_PRECISION"
_EMBEDDINGS = ("embed_tokens", "wte", "embeddings")
_LAYER_KEYS = "quant_algo group_size pre_quant_scale lora_rank packing effective_bits block_payload_bytes"
_KEYS = (
    keys(f"{_LAYER_KEYS} exclude_modules ignore producer kv_cache_quant_algo")
    | keys("kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported")
    | keys(_LAYER_KEYS, under="quantized_layers.*")
    | keys(_LAYER_KEYS, under="config_groups.*")
    | CONFIG_GROUPS
)


class Layer(Document):
    """One entry of `quantized_layers`."""

    quant_algo: str | None = Field(description="Null if the module is not quantized.")
    group_size: int | None = Field(None, description="The weights that one scale covers.")


class Quantization(Document):
    """`quantization` in hf_quant_config.json, or `quantization_config` in config.json."""

    quant_algo: str | None = Field(None, description="For each module that neither list below names.")
    group_size: int | None = Field(None, description="The weights that one scale of `quant_algo` covers.")
    quantized_layers: dict[str, Layer] | None = Field(None, description="By module or parent; the nearest counts.")
    exclude_modules: list[str] | None = Field(
        None,
        validation_alias=AliasChoices("exclude_modules", "ignore"),
        description="Names or globs of unquantized modules. In config.json it is called `ignore`.",
    )


class QuantConfigFile(Document):
    """hf_quant_config.json. Only the keys that are read are listed here."""

    quantization: Quantization


class _GroupPrecision(Document):
    num_bits: int | None = None
    group_size: int | None = None


class _ConfigGroup(Document):
    targets: list[str] = []
    weights: _GroupPrecision | None = None
    input_activations: _GroupPrecision | None = None


class _ConfigGroups(Document):
    """config.json repeats the algorithms in compressed-tensors' words."""

    config_groups: dict[str, _ConfigGroup] | None = None


class ModelOpt(Format):
    """One algorithm for the whole model, or one for each module that `quantized_layers` names."""

    methods = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed", "modelopt_mxfp8")
    side_files = ("hf_quant_config.json",)
    known_keys = _KEYS | {f"quantization.{key}" for key in _KEYS}

    def __init__(self, config: dict[str, Any], side_config: dict[str, Any]) -> None:
        super().__init__(config, side_config)
        copies = [
            validated(Quantization, content.get("quantization", content), subject)
            for content, subject in ((config, "config.json"), (side_config, self.side_files[0]))
        ]
        self._default = _agreed("quant_algo", {_algorithm_name(copy.quant_algo) for copy in copies} - {None})
        entries: dict[str, set[str | None]] = {}
        self._spelled: dict[str, str] = {}  # each entry's name as the config has it
        self._group_sizes: dict[str | None, set[int | None]] = {None: {copy.group_size for copy in copies}}  # by entry
        for copy in copies:
            for name, layer in (copy.quantized_layers or {}).items():
                self._group_sizes.setdefault(canonical(name), set()).add(layer.group_size)
                entries.setdefault(canonical(name), set()).add(_algorithm_name(layer.quant_algo))
                self._spelled[canonical(name)] = name
        self._layers = {key: _agreed(self._spelled[key], algorithms) for key, algorithms in entries.items()}
        used = {self._default, *self._layers.values()} - {None, _MIXED}
        raise_all("The ModelOpt config", [_unknown(str(name)) for name in used if name not in ALGORITHMS])

        excluded = {name for copy in copies for name in copy.exclude_modules or []}
        globs = sorted(name for name in excluded if "*" in name)
        self._excluded = {canonical(name) for name in excluded}
        self._excluded_globs = re.compile("|".join(map(fnmatch.translate, globs))) if globs else None
        self._packed_under: dict[str, bool] = {}  # whether any weight under each entry was quantized
        groups = validated(_ConfigGroups, config, "config.json").config_groups or {}
        self._groups = {canonical(target): group for group in groups.values() for target in group.targets}

    def decode(self, module: StoredModule) -> Source:
        """The module's weight, by the algorithm of its nearest entry in `quantized_layers`, else `quant_algo`."""
        entry = next((name for name in lineage(module.key) if name in self._layers), None)
        name = self._layers[entry] if entry is not None else self._default
        dtype = module.dtype("weight")
        is_packed = dtype is not None and dtype not in FLOATS
        # ModelOpt lists a convolution that its recipe matched, and exports it as floats.
        is_convolution = not module.is_parameter and len(module.stored_shape("weight")) > 2
        if entry is not None and name and (is_packed or not is_convolution):
            self._packed_under[entry] = is_packed or self._packed_under.get(entry, False)
        if not is_packed:
            if module.has("weight_scale"):
                raise module.error(f"it has a weight_scale, but its weight is {dtype or 'missing'}")
            return module.floats()
        if name is None or name == _MIXED or (entry is None and self._is_excluded(module)):
            raise module.error(f"its weight is {dtype}, but the ModelOpt config leaves it unquantized")
        algorithm = ALGORITHMS[name]
        if dtype != algorithm.dtype:
            where = "quant_algo" if entry is None else "quantized_layers"
            raise module.error(f"{where} says {name}, which stores {algorithm.dtype}, but its weight is {dtype}")
        return weight_of(module, algorithm, self._scheme(module, entry, name))

    def problems(self, modules: Collection[str]) -> list[str]:
        """The entries of `quantized_layers` that match no module, or only floats."""
        faults = []
        for key in self._layers:
            if key not in modules:
                faults.append(f"names {self._spelled[key]}, which matches no module")
        for key, is_packed in self._packed_under.items():
            # ModelOpt exports an embedding that is tied to the head as floats, and lists it all the same.
            is_tied_embedding = key in _EMBEDDINGS and "lm_head" not in modules
            if not is_packed and not is_tied_embedding:
                faults.append(f"says {self._spelled[key]} is {self._layers[key]}, but it holds floats")
        return [f"quantized_layers {fault}. Use the config that was exported with these weights." for fault in faults]

    def _scheme(self, module: StoredModule, entry: str | None, algorithm: str) -> ModuleScheme:
        a4, sizes = ALGORITHMS[algorithm].a4, set(self._group_sizes[entry])
        targets = lineage(module.key)
        if entry is None:  # a group for all linear layers says nothing of one that has its own entry
            targets.append("Linear")
        group = next((self._groups[target] for target in targets if target in self._groups), None)
        if group and group.weights:
            # ModelOpt gives NVFP4_AWQ the group of W4A8_AWQ, though it calibrates 4-bit activations for it.
            bits = (None, 4, 8) if algorithm == "NVFP4_AWQ" else (None, 4)
            a4 = a4 and group.input_activations is not None and group.input_activations.num_bits in bits
            sizes.add(group.weights.group_size)
        stated = sorted(size for size in sizes if size and size > 0)
        if len(stated) > 1:
            raise module.error(
                f"the ModelOpt config gives its weight_scale a group_size of {stated[0]} and {stated[1]}"
            )
        return ModuleScheme(a4, stated[0] if stated else None)

    def _is_excluded(self, module: StoredModule) -> bool:
        named_by = lineage(module.key)[:-1]  # the last is the whole model
        if not self._excluded.isdisjoint(named_by):
            return True
        globs = self._excluded_globs
        return globs is not None and any(globs.match(name) for name in spellings(module.name))


def _algorithm_name(name: str | None) -> str | None:
    """The name in capitals; None if it means unquantized."""
    if not name or name.upper() == "NONE":
        return None
    return OTHER_NAMES.get(name.upper(), name.upper())


def _agreed(subject: str, algorithms: set[str | None]) -> str | None:
    """The one algorithm that the copies of the config give. Raises `Error` if they differ."""
    meanings = {ALGORITHMS.get(name or "", name) for name in algorithms}
    if len(meanings) > 1:
        raise Error(
            f"config.json and hf_quant_config.json disagree on {subject}: {' or '.join(sorted(map(str, algorithms)))}. "
            "Correct or remove the stale one."
        )
    return min(algorithms, key=str, default=None)


def _unknown(name: str) -> str:
    return (
        f"The ModelOpt algorithm '{name[:80]}' is not supported; the nearest is {nearest(name, ALGORITHMS)}. "
        "Convert the model that it was quantized from."
    )
