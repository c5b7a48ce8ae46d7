"""NVIDIA ModelOpt. Its config may be in config.json, in hf_quant_config.json, or spread over both."""

import fnmatch
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, Field

from gguf_tools.common.errors import Error, nearest, raise_all, some
from gguf_tools.storage.documents import Document, validated
from gguf_tools.tensors.sources import Source

from ..checkpoint.names import canonical, lineage, spellings
from ..checkpoint.raw import FLOATS
from .base import Format
from .layouts.adjusted import plus_low_rank, times_columns
from .layouts.codes import AcrossRows, SignedBytes
from .layouts.fp8 import fp8
from .layouts.grid import grid
from .layouts.integers import integers
from .layouts.mxfp4 import mxfp4
from .layouts.nvfp4 import nvfp4
from .module import Module

_MIXED = "MIXED_PRECISION"


class Layer(Document):
    """One entry of `quantized_layers`."""

    quant_algo: str | None = Field(description="Null if the module is not quantized.")


class Quantization(Document):
    """`quantization` in hf_quant_config.json, or `quantization_config` in config.json."""

    quant_algo: str | None = Field(None, description="For each module that neither list below names.")
    quantized_layers: dict[str, Layer] | None = Field(None, description="By module or parent; the nearest counts.")
    exclude_modules: list[str] | None = Field(
        None,
        validation_alias=AliasChoices("exclude_modules", "ignore"),
        description="Names or globs of unquantized modules. In config.json it is called `ignore`.",
    )


class QuantConfigFile(Document):
    """hf_quant_config.json. Keys that are not listed here are ignored."""

    quantization: Quantization


def _nvfp4(module: Module, a4: bool) -> Source:
    input_scale = module.optional_scale("input_scale")
    return nvfp4(module, "weight", module.scale("weight_scale_2"), input_scale, a4=a4)


def _mxfp4(module: Module, a4: bool) -> Source:
    return mxfp4(module, "weight", a4=a4)


def _fp8(module: Module, _a4: bool) -> Source:
    return fp8(module, "weight_scale", None, module.optional_scale("input_scale"))


def _fp8_rows(module: Module, _a4: bool) -> Source:
    return fp8(module, "weight_scale", (1, module.inputs))


def _mxfp8(module: Module, _a4: bool) -> Source:
    return fp8(module, "weight_scale", (1, 32))


def _fp8_blocks(module: Module, _a4: bool) -> Source:
    return fp8(module, "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale", (128, 128))


def _int8(module: Module, _a4: bool) -> Source:
    codes = SignedBytes(module.part("weight", "I8", module.shape))
    return integers(module, codes, 8, grid(module, "weight_scale", (1, module.inputs)))


def _int4(module: Module, _a4: bool) -> Source:
    module.skip("weight_scale_2")  # W4A8's kernel passes through FP8 with it; the weights do not depend on it
    words = module.part("weight", "U8", (*module.shape[:-2], module.outputs // 2, module.inputs))
    groups = math.prod(module.part("weight_scale", FLOATS).shape[-1:])
    group_size = max(module.inputs // max(groups, 1), 1)  # an empty scale is refused for its shape, just below
    scales = grid(module, "weight_scale", (1, group_size))
    if module.outputs % 2 or module.inputs % groups:
        raise module.error(f"INT4 needs an even number of rows, and rows that its {groups} groups divide")
    return integers(module, AcrossRows(words, 4, flip=8), 4, scales)


@dataclass(frozen=True)
class _Algorithm:
    """What one value of `quant_algo` means."""

    dtype: str  # of the stored weight
    decoder: Callable[[Module, bool], Source]  # it takes the module and `a4`
    a4: bool = False  # it was calibrated for 4-bit activations
    expects_input_scale: bool = False
    has_low_rank: bool = False  # SVDQuant's correction must be there


_ALGORITHMS = {
    "NVFP4": _Algorithm("U8", _nvfp4, a4=True, expects_input_scale=True),
    "NVFP4_AWQ": _Algorithm("U8", _nvfp4, a4=True, expects_input_scale=True),
    "NVFP4_SVD": _Algorithm("U8", _nvfp4, a4=True, expects_input_scale=True, has_low_rank=True),
    "W4A16_NVFP4": _Algorithm("U8", _nvfp4),
    "W4A8_NVFP4_FP8": _Algorithm("U8", _nvfp4),
    "MXFP4": _Algorithm("U8", _mxfp4, a4=True),
    "W4A16_MXFP4": _Algorithm("U8", _mxfp4),
    "W4A8_MXFP4_FP8": _Algorithm("U8", _mxfp4),
    "FP8": _Algorithm("F8_E4M3", _fp8),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm("F8_E4M3", _fp8_rows),
    "MXFP8": _Algorithm("F8_E4M3", _mxfp8),
    "FP8_PB_WO": _Algorithm("F8_E4M3", _fp8_blocks),
    "FP8_PB": _Algorithm("F8_E4M3", _fp8_blocks),
    "FP8_BLOCK_SCALES": _Algorithm("F8_E4M3", _fp8_blocks),
    "W8A16": _Algorithm("I8", _int8),
    "W8A8_SQ_PER_CHANNEL": _Algorithm("I8", _int8),
    "W4A16_AWQ": _Algorithm("U8", _int4),
    "W4A8_AWQ": _Algorithm("U8", _int4),
}


def _adjusted(module: Module, source: Source, algorithm: _Algorithm) -> Source:
    """The layer computes (W + B A) (s * x), with s its `pre_quant_scale`."""
    module.skip("input_scale")
    if algorithm.has_low_rank or module.has("svdquant_lora_a"):
        rank = math.prod(module.part("svdquant_lora_a", FLOATS).shape[:1])
        down = module.part("svdquant_lora_a", FLOATS, (rank, module.inputs))
        up = module.part("svdquant_lora_b", FLOATS, (module.outputs, rank))
        source = plus_low_rank(source, up, down, 1.0, "a low-rank correction is added to it")
    if module.has("pre_quant_scale"):
        factors = module.part("pre_quant_scale", FLOATS, (module.inputs,))
        if (factors.floats() != 1).any():
            source = times_columns(source, factors, "its pre_quant_scale multiplies its columns")
    return source


class ModelOpt(Format):
    """One algorithm for the whole model, or one for each module that `quantized_layers` names."""

    methods = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed", "modelopt_mxfp8")
    side_files = ("hf_quant_config.json",)

    def __init__(self, config: dict[str, Any], side_config: dict[str, Any]) -> None:
        super().__init__(config, side_config)
        copies = [
            validated(Quantization, content.get("quantization", content), subject)
            for content, subject in ((config, "config.json"), (side_config, self.side_files[0]))
        ]
        self._default = _agreed("quant_algo", {_algorithm_name(copy.quant_algo) for copy in copies} - {None})
        entries: dict[str, set[str | None]] = {}
        self._spelled: dict[str, str] = {}  # each entry's name as the config has it
        for copy in copies:
            for name, layer in (copy.quantized_layers or {}).items():
                entries.setdefault(canonical(name), set()).add(_algorithm_name(layer.quant_algo))
                self._spelled[canonical(name)] = name
        self._layers = {key: _agreed(self._spelled[key], algorithms) for key, algorithms in entries.items()}
        used = {self._default, *self._layers.values()} - {None, _MIXED}
        raise_all("The ModelOpt config", [_unknown(str(name)) for name in used if name not in _ALGORITHMS])

        excluded = {name for copy in copies for name in copy.exclude_modules or []}
        globs = sorted(name for name in excluded if "*" in name)
        self._excluded = {canonical(name) for name in excluded}
        self._excluded_globs = re.compile("|".join(map(fnmatch.translate, globs))) if globs else None
        self._packed_under: dict[str, bool] = {}  # whether any weight under each entry was quantized
        self._uncalibrated: list[str] = []

    def decode(self, module: Module) -> Source:
        """The module's weight, by the algorithm of its nearest entry in `quantized_layers`, else `quant_algo`."""
        entry = next((name for name in lineage(module.key) if name in self._layers), None)
        name = self._layers[entry] if entry is not None else self._default
        dtype = module.dtype("weight")
        is_packed = dtype is not None and dtype not in FLOATS
        if entry is not None and name:
            self._packed_under[entry] = is_packed or self._packed_under.get(entry, False)
        if not is_packed:
            if module.has("weight_scale"):
                raise module.error(f"it has a weight_scale, but its weight is {dtype or 'missing'}")
            return module.floats()
        if name is None or name == _MIXED or (entry is None and self._is_excluded(module)):
            raise module.error(f"its weight is {dtype}, but the ModelOpt config leaves it unquantized")
        algorithm = _ALGORITHMS[name]
        if dtype != algorithm.dtype:
            where = "quant_algo" if entry is None else "quantized_layers"
            raise module.error(f"{where} says {name}, which stores {algorithm.dtype}, but its weight is {dtype}")
        if algorithm.expects_input_scale and not module.has("input_scale"):
            self._uncalibrated.append(module.name)
        return _adjusted(module, algorithm.decoder(module, algorithm.a4), algorithm)

    def problems(self, modules: Collection[str]) -> list[str]:
        """The entries of `quantized_layers` that match no module, or only floats. Also warns of absent input scales."""
        if self._uncalibrated:
            self.warnings.append(f"{some(self._uncalibrated)} asks for 4-bit activations but has no input_scale.")
        faults = []
        for key in self._layers:
            if key not in modules:
                faults.append(f"names {self._spelled[key]}, which matches no module")
        for key, is_packed in self._packed_under.items():
            if not is_packed:
                faults.append(f"says {self._spelled[key]} is {self._layers[key]}, but it holds floats")
        return [f"quantized_layers {fault}. Use the config that was exported with these weights." for fault in faults]

    def _is_excluded(self, module: Module) -> bool:
        named_by = lineage(module.key)[:-1]  # the last is the whole model
        if not self._excluded.isdisjoint(named_by):
            return True
        globs = self._excluded_globs
        return globs is not None and any(globs.match(name) for name in spellings(module.name))


def _algorithm_name(name: str | None) -> str | None:
    """The name in capitals; None if it means unquantized."""
    return None if not name or name.upper() == "NONE" else name.upper()


def _agreed(subject: str, algorithms: set[str | None]) -> str | None:
    """The one algorithm that the copies of the config give. Raises `Error` if they differ."""
    if len(algorithms) > 1:
        raise Error(
            f"config.json and hf_quant_config.json disagree on {subject}: {' or '.join(sorted(map(str, algorithms)))}. "
            "Correct or remove the stale one."
        )
    return next(iter(algorithms), None)


def _unknown(name: str) -> str:
    return (
        f"The ModelOpt algorithm '{name[:80]}' is not supported; the nearest is {nearest(name, _ALGORITHMS)}. "
        "Convert the model that it was quantized from."
    )
