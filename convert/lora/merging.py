"""Merge a LoRA adapter into its base, a few rows at a time."""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from itertools import filterfalse
from typing import Any

from gguf_tools.common.errors import Error, raise_all
from gguf_tools.storage.documents import Document, validated
from gguf_tools.tensors.sources import Source

from ..checkpoint.fields import Size
from ..checkpoint.inventory import read_weight_file
from ..checkpoint.names import canonical, expression, spellings
from ..checkpoint.raw import FLOATS, RawTensor
from ..formats.base import Format
from ..formats.layouts.adjusted import plus_low_rank
from ..formats.module import Module
from .experts import Place, find_place, is_experts_factor, is_targeted, plus_update, read_updates
from .folder import CONFIG, AdapterFolder

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_EMBEDDINGS = ("embed_tokens", "wte", "embeddings")
_HEAD = "lm_head"
_NOT_MERGED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "lora_bias": "a LoRA bias",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trainable tokens",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# These take their starting point out of the base weights, so the adapter alone does not give the model.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


class _Settings(Document):
    r: Size = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Size] | None = None
    alpha_pattern: dict[str, float] | None = None
    ensure_weight_tying: bool = False
    target_parameters: list[str] | None = None
    peft_version: str | None = None


class Adapter:
    """A LoRA adapter's settings and tensors. Reading one raises `Error` if it is of a kind that is not merged."""

    def __init__(self, folder: AdapterFolder) -> None:
        self.folder = folder
        content = folder.json(CONFIG)
        _refuse_other_kinds(content)
        self.settings = validated(_Settings, content, CONFIG)
        name = next(filter(folder.adapter.has, _FILES), None)
        tensors = read_weight_file(folder.adapter, name) if name else []
        if not tensors:
            raise Error(f"{folder.adapter.label} has no tensors in {' or '.join(_FILES)}. Save the adapter again.")
        self.tensors: dict[str, RawTensor] = {}
        self._untrained: dict[str, RawTensor] = {}  # base weights that PEFT saves, as it does once they are resized
        factors = [tensor for tensor in tensors if is_experts_factor(tensor)]
        self.expert_updates = read_updates(factors, self.settings.target_parameters or [])
        for tensor in filterfalse(is_experts_factor, tensors):
            plain = replace(tensor, name=_plain_name(tensor.name))
            if ".original_module." not in tensor.name:
                self.tensors[canonical(plain.name)] = plain
            if ".original_module." in tensor.name or ".base_layer." in tensor.name:
                self._untrained[canonical(plain.name)] = plain

    @property
    def embedding_rows(self) -> int | None:
        """The rows of the adapter's own embedding, if it saved one. Training may have added tokens."""
        for name in _EMBEDDINGS:
            saved = self.tensors.get(f"{name}.weight")
            if saved and saved.shape:
                return saved.shape[0]
        return None

    def over(self, base: list[RawTensor], *, tied: bool) -> list[RawTensor]:
        """The base's tensors and the adapter's, where a weight that the adapter holds whole replaces the base's.

        `tied` says that the base's head is its embedding; it then gets its own tensor if the adapter parts the two.
        """
        original = {canonical(tensor.name): tensor for tensor in base}
        self.tensors = _named_as_in(original, self.tensors)
        # A new weight displaces all that described the old one, such as its scales, but not the bias.
        replaced = tuple(name.removesuffix("weight") for name in self.tensors if name.endswith(".weight"))
        merged = {name: it for name, it in original.items() if name.endswith("bias") or not name.startswith(replaced)}
        merged |= self.tensors

        head = f"{_HEAD}.weight"
        embedding = next((f"{name}.weight" for name in _EMBEDDINGS if f"{name}.weight" in original), None)
        if tied and embedding and head not in merged and self._unties_head():
            # PEFT adapts each of a tied pair by itself, so the head starts from the untrained embedding.
            if embedding in self._untrained:
                start = self._untrained[embedding]
            elif merged[embedding].shape != original[embedding].shape:  # it was resized
                start = merged[embedding]
            else:
                start = original[embedding]
            merged[head] = replace(start, name=head)
        return list(merged.values())

    def _unties_head(self) -> bool:
        """Whether a head that was tied to the embedding differs from it once the adapter is merged."""
        touched = {name.partition(".")[0] for name in self.tensors}
        if _HEAD in touched:
            return True
        return not touched.isdisjoint(_EMBEDDINGS) and not self.settings.ensure_weight_tying


class Merging(Format):
    """The base's format, with the adapter on top."""

    def __init__(self, base: Format, adapter: Adapter) -> None:
        self.base = base
        self.adapter = adapter
        self.warnings = base.warnings
        self._model_type = str(adapter.folder.json("config.json").get("model_type"))
        self._merged_experts: dict[str, int] = {}  # by fused parameter, how many experts the base has

    def decode(self, module: Module) -> Source:
        """The base's weight, plus the adapter's low-rank update if it has one for this module."""
        is_replaced = f"{module.key}.weight" in self.adapter.tensors
        source = module.floats() if is_replaced else self.base.decode(module)
        if place := find_place(module.key, self.adapter.expert_updates):
            return self._with_experts_update(source, place)
        is_linear = module.has("lora_A.weight") or module.has("lora_B.weight")
        if not (is_linear or module.has("lora_embedding_A") or module.has("lora_embedding_B")):
            return source
        if len(module.shape) != 2:
            raise Error(f"{module.name}: LoRA is merged only into matrices. Merge it with PEFT's merge_and_unload().")
        module = module.as_linear()
        rank, strength = self._rank_and_strength(self._names_in_peft(module))
        if is_linear:
            up = module.part("lora_B.weight", FLOATS, (module.outputs, rank))
            down = module.part("lora_A.weight", FLOATS, (rank, module.inputs))
        else:
            up = module.part("lora_embedding_A", FLOATS, (rank, module.outputs)).transposed()
            down = module.part("lora_embedding_B", FLOATS, (module.inputs, rank)).transposed()
        return plus_low_rank(source, up, down, strength, "a LoRA adapter is merged into it")

    def problems(self, modules: Collection[str]) -> list[str]:
        """What is wrong with the base's quantization config, and the updates of experts that the base lacks."""
        problems = self.base.problems(modules)
        for update in self.adapter.expert_updates.values():
            rank, _ = self._rank_and_strength(spellings(update.name))
            count = self._merged_experts.get(update.name, 0)
            if update.a.shape[:1] != (count * rank,):
                problems.append(
                    f"The adapter's update of {update.name} is not one of rank {rank} for the base's {count} experts. "
                    "Give the base that it was trained on with --base."
                )
        return problems

    def _with_experts_update(self, source: Source, place: Place) -> Source:
        name = place.update.name
        count = source.matrices if place.expert is None else place.expert + 1
        self._merged_experts[name] = max(count, self._merged_experts.get(name, 0))
        rank, strength = self._rank_and_strength(spellings(name))
        version = self.adapter.settings.peft_version
        return plus_update(source, place, rank, strength, model_type=self._model_type, peft_version=version)

    def _names_in_peft(self, module: Module) -> list[str]:
        """What the adapter's patterns may call a module. A router is targeted as a parameter, with `.weight`."""
        loaded = module.name.removesuffix(".layer")  # Granite's router
        names = spellings(loaded) + spellings(loaded.replace(".block_sparse_moe.", ".mlp."))
        as_parameter = [f"{name}.weight" for name in names]
        targets = self.adapter.settings.target_parameters or []
        return as_parameter if any(is_targeted(name, targets) for name in as_parameter) else names

    def _rank_and_strength(self, names: list[str]) -> tuple[int, float]:
        """The rank of the update for the weight with these names, and the factor that multiplies it."""
        settings = self.adapter.settings
        rank = int(_for_module(settings.rank_pattern, names, settings.r))
        alpha = _for_module(settings.alpha_pattern, names, settings.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if settings.use_rslora else rank)


def _named_as_in(base: Collection[str], tensors: dict[str, RawTensor]) -> dict[str, RawTensor]:
    """The adapter's tensors under the base's names, where transformers renames a module as it loads it."""
    modules = {name.rpartition(".")[0] for name in base}
    renamed = {}
    for name, tensor in tensors.items():
        module, separator, rest = name.partition(".lora_") if ".lora_" in name else name.rpartition(".")
        published = module.replace(".mlp.", ".block_sparse_moe.")
        candidates = (module, published, f"{published}.layer")  # the last is Granite's router
        stored = next((candidate for candidate in candidates if candidate in modules), module)
        key = stored + separator + rest
        renamed[key] = tensor if key == name else replace(tensor, name=key)
    return renamed


def _for_module(patterns: dict[str, int] | dict[str, float] | None, names: list[str], default: float) -> float:
    """The value of the first pattern that matches the end of one of a module's names, as in PEFT."""
    for pattern, value in (patterns or {}).items():
        suffix = expression(rf"(.*\.)?({pattern})$")
        if any(suffix.match(name) for name in names):
            return value
    return default


def _plain_name(name: str) -> str:
    """A tensor's name without what PEFT's wrappers and its default adapter's name add."""
    name = name.removeprefix("base_model.model.")
    name = re.sub(r"\.(base_layer|original_module|modules_to_save(\.default)?)\.", ".", name)
    return re.sub(r"(\.lora_(embedding_)?[AB])\.default", r"\1", name)


def _refuse_other_kinds(config: dict[str, Any]) -> None:
    kinds = [f"{kind} ({key})" for key, kind in _NOT_MERGED.items() if config.get(key)]
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        kinds.append(f"the method {config['peft_type']!s:.40}")
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        kinds.append(f"{config['init_lora_weights']!s:.40} initialization")
    remedy = "Merge it with PEFT's merge_and_unload(), and convert the result."
    raise_all("The adapter", [f"The adapter uses {kind}, which is not merged. {remedy}" for kind in kinds])
