"""Merge a LoRA adapter into its base, a few rows at a time."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gguf_tools.common.errors import Error
from gguf_tools.tensors.operations import concatenate, take
from gguf_tools.tensors.sources import Source

from ..checkpoint.names import spellings
from ..checkpoint.raw import FLOATS, RawTensor
from ..formats.base import Format
from ..formats.layouts.adjusted import plus_low_rank
from ..formats.module import StoredModule
from .adapter import Adapter
from .experts import FusedSlice, find_place, plus_update
from .kinds import MERGE_IN_PEFT
from .variants import MAGNITUDES, TOKEN_ROWS, WHY_DECODED, with_column_norms, with_row_norms, with_rows


class FusedQkv(NamedTuple):
    """A module of each layer that transformers cuts into Q, K and V as it loads it, so that PEFT adapts each."""

    name: str
    kv_rows: int


class Merging(Format):
    """The base's format, with the adapter on top."""

    def __init__(self, base: Format, adapter: Adapter, fused_qkv: FusedQkv | None = None) -> None:
        self._fused_qkv = fused_qkv
        self.base = base
        self.adapter = adapter
        self.warnings = base.warnings
        self._model_type = str(adapter.folder.json("config.json").get("model_type"))
        self._merged_experts: dict[str, int] = {}  # by fused parameter, how many experts the base has

    def arranged(self, tensors: Iterable[RawTensor]) -> Iterable[RawTensor]:
        """The tensors as the base's format arranges them."""
        return self.base.arranged(tensors)

    def decode(self, module: StoredModule) -> Source:
        """The base's weight, plus the adapter's low-rank update if it has one for this module."""
        is_replaced = f"{module.key}.weight" in self.adapter.tensors
        source = module.floats() if is_replaced else self.base.decode(module)
        if place := find_place(module.key, self.adapter.expert_updates):
            return self._with_experts_update(source, place)
        if self._fused_qkv and module.key.endswith(f".{self._fused_qkv.name}"):
            source = self._with_each_of_qkv(source, module, self._fused_qkv)
        return self._with_update(source, module)

    def _with_each_of_qkv(self, source: Source, module: StoredModule, fused: FusedQkv) -> Source:
        layer = re.sub(r"^\D*", "layers.", module.key.removesuffix(fused.name))
        sizes = {"q": source.rows - 2 * fused.kv_rows, "k": fused.kv_rows, "v": fused.kv_rows}
        parts: list[Source] = []
        merged: list[Source] = []
        for letter, size in sizes.items():
            top, key = sum(part.rows for part in parts), f"{layer}self_attn.{letter}_proj"
            parts.append(take(source, -2, top + np.arange(size)))
            # It shares the module's list of the tensors that are used.
            merged.append(self._with_update(parts[-1], replace(module, name=key, key=key, shape=parts[-1].shape)))
        return source if merged == parts else concatenate(merged)

    def _with_update(self, source: Source, module: StoredModule) -> Source:
        if module.has(TOKEN_ROWS):
            source = self._with_trained_tokens(source, module)
        is_linear = module.has("lora_A.weight") or module.has("lora_B.weight")
        if not (is_linear or module.has("lora_embedding_A") or module.has("lora_embedding_B")):
            return source
        if len(module.shape) != 2:
            raise Error(f"{module.name}: LoRA is merged only into matrices. {MERGE_IN_PEFT}")
        module = module.as_linear()
        rank, strength = self.adapter.rank_and_strength(self.adapter.names_in_peft(module.name))
        if is_linear:
            up = module.part("lora_B.weight", FLOATS, (module.outputs, rank))
            down = module.part("lora_A.weight", FLOATS, (rank, module.inputs))
        else:
            up = module.part("lora_embedding_A", FLOATS, (rank, module.outputs)).transposed()
            down = module.part("lora_embedding_B", FLOATS, (module.inputs, rank)).transposed()
        merged = plus_low_rank(source, up, down, strength, WHY_DECODED)
        if not self.adapter.settings.use_dora:
            return merged
        # DoRA has a magnitude for each output, and an embedding's outputs are its columns.
        if is_linear:
            return with_row_norms(merged, module.part(MAGNITUDES, FLOATS, (module.outputs,)))
        return with_column_norms(merged, module.part(MAGNITUDES, FLOATS, (module.inputs,)))

    def problems(self, modules: Collection[str]) -> list[str]:
        """What is wrong with the base's quantization config, and the updates of experts that the base lacks."""
        problems = self.base.problems(modules)
        for update in self.adapter.expert_updates.values():
            rank, _ = self.adapter.rank_and_strength(spellings(update.name))
            count = self._merged_experts.get(update.name, 0)
            if update.a.shape[:1] != (count * rank,):
                problems.append(
                    f"The adapter's update of {update.name} is not one of rank {rank} for the base's {count} experts. "
                    "Give the base that it was trained on with --base."
                )
        return problems

    def _with_trained_tokens(self, source: Source, module: StoredModule) -> Source:
        indices, stored = self.adapter.trained_tokens(module.key), module.stored_shape(TOKEN_ROWS)
        if stored != (len(indices), module.inputs):
            raise Error(
                f"The adapter's trained tokens for {module.name} are {list(stored)}, but its config names "
                f"{len(indices)} tokens and the base's rows are {module.inputs} long. Use the config and the base that "
                "it was trained with."
            )
        if max(indices, default=0) >= source.rows:
            raise Error(
                f"The adapter trains token {max(indices)}, and the base has only {source.rows}. Save it with "
                "save_embedding_layers=True, or give the resized base with --base."
            )
        return with_rows(source, indices, module.part(TOKEN_ROWS, FLOATS))

    def _with_experts_update(self, source: Source, place: FusedSlice) -> Source:
        name = place.update.name
        count = source.matrices if place.expert is None else place.expert + 1
        self._merged_experts[name] = max(count, self._merged_experts.get(name, 0))
        rank, strength = self.adapter.rank_and_strength(spellings(name))
        version = self.adapter.settings.peft_version
        return plus_update(source, place, rank, strength, model_type=self._model_type, peft_version=version)
