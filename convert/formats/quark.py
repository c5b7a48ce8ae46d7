"""AMD Quark's FP4 and FP8, as `export_safetensors` writes them."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator

from gguf_tools.common.errors import Error
from gguf_tools.storage.documents import Document, validated
from gguf_tools.tensors.sources import Source

from ..checkpoint.fields import Size
from ..checkpoint.names import spellings
from ..checkpoint.raw import FLOATS, RawTensor
from .base import Format
from .keys import keys
from .layouts.fp8 import fp8
from .layouts.mxfp4 import mxfp4
from .layouts.views import nvfp4_with_optional_scales
from .module import StoredModule

_REMEDY = "Convert the model that it was quantized from."
# These change only the stored weights, and so does a rotation that is not online.
_OFFLINE_ALGORITHMS = ("smooth", "autosmoothquant", "awq", "gptq", "gptaq", "autoround", "qronos", "rotation")
_CACHE_SCALES = {"k_proj": "k_scale", "v_proj": "v_scale", "qkv_proj": "kv_scale"}


def _listed(value: object) -> object:
    return [value] if isinstance(value, dict) else value or []


_T = TypeVar("_T")
_Several = Annotated[list[_T], BeforeValidator(_listed)]  # Quark writes null for none, and one without a list


class _Stage(Document):
    """One quantizer. A later one quantizes the result again or, with `is_scale_quant`, its scales."""

    dtype: str
    qscheme: str | None = None
    ch_axis: int | None = None
    group_size: int | None = None
    block_size: tuple[Size, Size] | None = None
    scale_format: str | None = None
    is_dynamic: bool | None = None
    is_scale_quant: bool = False

    @property
    def kind(self) -> str:
        """The dtype and what one scale covers, such as `fp4 per_group 32`."""
        is_along_rows = self.qscheme == "per_group" and self.ch_axis in (-1, 1)
        extent = self.group_size if is_along_rows else None if self.ch_axis is None else f"of axis {self.ch_axis}"
        return " ".join(str(word) for word in (self.dtype, self.qscheme, extent) if word)


class _LayerScheme(Document):
    weight: _Several[_Stage] = []
    bias: _Several[_Stage] = []
    input_tensors: _Several[_Stage] = []
    output_tensors: _Several[_Stage] = []


class _Algorithm(Document):
    name: str
    online_r1_rotation: bool | None = None
    r3: bool | None = None
    r4: bool | None = None


class _Export(Document):
    weight_format: str = "real_quantized"


class _QuarkSettings(Document):
    global_quant_config: _LayerScheme
    layer_type_quant_config: dict[str, _LayerScheme] | None = None
    layer_quant_config: dict[str, _LayerScheme] | None = None
    kv_cache_quant_config: dict[str, _LayerScheme] | None = None
    algo_config: _Several[_Algorithm] = []
    export: _Export = _Export()


class Quark(Format):
    """A module has the first scheme whose glob matches its name, else that of its class, else the global one."""

    methods = ("quark",)
    known_keys = keys(
        """global_quant_config layer_type_quant_config layer_quant_config exclude algo_config quant_mode version
        kv_cache_quant_config kv_cache_post_rope softmax_quant_spec pack_method"""
    ) | keys("weight_format pack_method kv_cache_group min_kv_scale weight_merge_groups", under="export")

    def __init__(self, config: dict[str, Any], side_config: dict[str, Any]) -> None:
        super().__init__(config, side_config)
        settings = validated(_QuarkSettings, config, "config.json's quantization_config")
        _refuse_extras(settings)
        self._default = (settings.layer_type_quant_config or {}).get("Linear", settings.global_quant_config)
        by_glob = settings.layer_quant_config or {}
        self._layers = list(by_glob.values())
        # One expression, since there may be a glob for each of a hundred thousand modules.
        globs = (f"{fnmatch.translate(glob)}(?P<n{index}>)" for index, glob in enumerate(by_glob))
        self._globs = re.compile("|".join(globs))
        self._cached = settings.kv_cache_quant_config or {}

    def arranged(self, tensors: Iterable[RawTensor]) -> Iterator[RawTensor]:
        """Quark stores the scales of an FP8 cache as those of K's and V's outputs. That of the softmax has no use."""
        for tensor in tensors:
            module, _, part = tensor.name.rpartition(".")
            attention, _, projection = module.rpartition(".")
            if part == "output_scale" and projection in _CACHE_SCALES and self._has_fp8_output(module):
                yield replace(tensor, name=f"{attention}.{_CACHE_SCALES[projection]}")
            elif part != "prob_output_scale":
                yield tensor

    def decode(self, module: StoredModule) -> Source:
        """The module's weight in its scheme, or its floats if it was excluded."""
        module.skip("input_scale", "input_scale_2")
        if module.dtype("weight") in FLOATS or not module.has("weight"):
            return module.floats()
        layer = self._layer_of(module.name)
        if not layer.weight:
            raise module.error(f"its weight is {module.dtype('weight')}, but the Quark config leaves it unquantized")
        if layer.bias:
            raise Error(f"{module.name}: Quark's quantized biases are not supported. {_REMEDY}")
        if source := _fp4(module, layer) or _fp8(module, layer.weight):
            return source
        stages = (f"{stage.kind} with {stage.scale_format or 'float'} scales" for stage in layer.weight)
        raise Error(
            f"{module.name}: Quark's {', then '.join(stages):.200} is not supported, only MXFP4, NVFP4 and FP8 E4M3. "
            f"{_REMEDY}"
        )

    def _has_fp8_output(self, name: str) -> bool:
        cached = (layer for glob, layer in self._cached.items() if fnmatch.filter(spellings(name), glob))
        return [stage.kind for stage in next(cached, self._layer_of(name)).output_tensors] == ["fp8_e4m3 per_tensor"]

    def _layer_of(self, name: str) -> _LayerScheme:
        matches = map(self._globs.match, spellings(name)) if self._layers else ()
        indices = [int(match.lastgroup[1:]) for match in matches if match and match.lastgroup]
        return self._layers[min(indices)] if indices else self._default


def _refuse_extras(settings: _QuarkSettings) -> None:
    if settings.export.weight_format != "real_quantized":
        raise Error(
            f"Quark's weight_format '{settings.export.weight_format:.40}' is not supported. "
            "Export with weight_format='real_quantized'."
        )
    for algorithm in settings.algo_config:
        if algorithm.name not in _OFFLINE_ALGORITHMS:
            raise Error(f"Quark's algorithm '{algorithm.name:.40}' is not supported: it may act at run time. {_REMEDY}")
        if online := [key for key in ("online_r1_rotation", "r3", "r4") if getattr(algorithm, key)]:
            raise Error(f"Quark's {online[0]} rotates activations at run time, which llama.cpp cannot do. {_REMEDY}")


def _fp4(module: StoredModule, layer: _LayerScheme) -> Source | None:
    """MXFP4 or NVFP4; None for any other scheme."""
    kinds, inputs = [stage.kind for stage in layer.weight], layer.input_tensors
    a4 = bool(inputs) and inputs[0].dtype == "fp4"
    if kinds == ["fp4 per_group 32"] and layer.weight[0].scale_format == "e8m0":
        return mxfp4(module, "weight", a4=a4)
    if kinds != ["fp4 per_group 16", "fp8_e4m3 per_tensor"] or not layer.weight[1].is_scale_quant:
        return None
    input_scale = module.activation_scale("input_scale_2" if len(inputs) > 1 else "input_scale")
    if a4 and input_scale is None and not inputs[-1].is_dynamic:
        module.notes.append("there is no input_scale_2, so it runs as W4A8, though the config has 4-bit activations.")
        a4 = False
    return nvfp4_with_optional_scales(module, module.scale("weight_scale_2"), input_scale, a4=a4)


def _fp8(module: StoredModule, stages: list[_Stage]) -> Source | None:
    """E4M3 with a scale for each matrix, row, group or block; None for any other scheme."""
    stage, *later = stages
    if later or stage.dtype != "fp8_e4m3" or stage.scale_format == "e5m3":
        return None
    if stage.qscheme == "per_tensor":
        return fp8(module, "weight_scale", None, module.activation_scale("input_scale"))
    if stage.qscheme == "per_channel" and stage.ch_axis == 0:
        return fp8(module, "weight_scale", (1, module.inputs))
    if stage.qscheme == "per_group" and stage.ch_axis in (-1, 1) and stage.group_size and stage.group_size > 0:
        return fp8(module, "weight_scale", (1, stage.group_size))
    if stage.qscheme == "per_block" and stage.block_size:
        return fp8(module, "weight_scale", stage.block_size)
    return None
