"""compressed-tensors, as llm-compressor writes it."""

import math
from collections.abc import Callable
from typing import Any

from pydantic import Field

from gguf_tools.common.errors import Error
from gguf_tools.storage.documents import Document, validated
from gguf_tools.tensors.sources import Source

from ..checkpoint.fields import Size
from ..checkpoint.names import canonical, expression, spellings
from ..checkpoint.raw import FLOATS, NUMPY_TYPES
from .base import Format
from .layouts.codes import AcrossRows, AlongRows, Codes, SignedBytes, words_for
from .layouts.fp8 import fp8
from .layouts.grid import grid
from .layouts.integers import integers
from .layouts.mxfp4 import mxfp4
from .layouts.nvfp4 import nvfp4
from .module import Module


class _Numbers(Document):
    num_bits: int = Field(8, ge=1, le=32)
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = Field(None, ge=-1)
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None

    def block(self, module: Module) -> tuple[int, int] | None:
        """What one scale covers; None is the whole matrix."""
        if self.block_structure:
            return self.block_structure
        if self.group_size and self.group_size > 0:
            return 1, min(self.group_size, module.inputs)
        return (1, module.inputs) if self.strategy == "channel" or self.group_size else None


class _Group(Document):
    targets: list[str] = []
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None


class _Use(Document):
    location: str


class _Transform(Document):
    apply: list[_Use] = []


class _Transforms(Document):
    config_groups: dict[str, _Transform] = {}


class _Settings(Document):
    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: _Transforms | None = None


class CompressedTensors(Format):
    methods = ("compressed-tensors", "compressed_tensors", "sparseml")

    def __init__(self, config: dict[str, Any], side_config: dict[str, Any]) -> None:
        super().__init__(config, side_config)
        settings = validated(_Settings, config, "config.json's quantization_config")
        _refuse_extras(settings)
        targets = {target: group for group in (settings.config_groups or {}).values() for target in group.targets}
        self._named = {canonical(target): group for target, group in targets.items()}
        self._matched = [(_matcher(target), targets[target]) for target in sorted(targets) if target.startswith("re:")]
        self._classes = {target: group for target, group in targets.items() if target[:1].isupper()}
        self._ignored = {canonical(target) for target in settings.ignore or []}

    def decode(self, module: Module) -> Source:
        module.skip("input_scale", "input_global_scale")
        group = self._group_of(module)
        if not module.has("weight_packed") and module.dtype("weight") in FLOATS:
            if group:  # saved before compression: the weights are the originals
                module.skip("weight_scale", "weight_zero_point", "weight_global_scale", "weight_g_idx")
            return module.floats()
        if group is None or group.weights is None:
            raise module.error("it is stored quantized, but the config's targets and ignore leave it unquantized")
        weights, inputs = group.weights, group.input_activations
        if weights.type == "int" and weights.num_bits <= 8:
            return _integers(module, weights)
        if module.has("weight_zero_point") and module.part("weight_zero_point", tuple(NUMPY_TYPES)).whole().any():
            raise module.error("it holds floats, but has zero points")
        a4 = inputs is not None and inputs.num_bits == 4
        if (weights.num_bits, weights.group_size) == (4, 16):
            scale = module.scale("weight_global_scale", inverse=True)
            return nvfp4(
                module, "weight_packed", scale, module.optional_scale("input_global_scale", inverse=True), a4=a4
            )
        if (weights.num_bits, weights.group_size) == (4, 32):
            return mxfp4(module, "weight_packed", a4=a4)
        if weights.num_bits == 8:
            block = weights.block(module)
            return fp8(module, "weight_scale", block, None if block else module.optional_scale("input_scale"))
        raise Error(
            f"{module.name}: {weights.num_bits}-bit {weights.type:.20} weights in groups of {weights.group_size} are "
            "not supported. Convert the model that it was quantized from."
        )

    def _group_of(self, module: Module) -> _Group | None:
        """As in the library: a name comes before an expression, and that before a class."""
        if module.key in self._ignored:
            return None
        if module.key in self._named:
            return self._named[module.key]
        by_class = self._classes.get("Embedding" if "embed" in module.key else "Linear")
        others = (group for name, group in self._classes.items() if name != "Embedding")
        return next((group for matches, group in self._matched if matches(module.name)), by_class or next(others, None))


def _matcher(target: str) -> Callable[[str], bool]:
    pattern = expression(target.removeprefix("re:"))
    return lambda name: any(map(pattern.match, spellings(name)))


def _refuse_extras(settings: _Settings) -> None:
    layout = "marlin-24" if settings.format == "marlin-24" else (settings.sparsity_config or {}).get("format", "dense")
    if layout != "dense":
        raise Error(f"The sparse layout '{layout!s:.40}' is not supported. Save with disable_sparse_compression=True.")
    for name, transform in (settings.transform_config or _Transforms()).config_groups.items():
        if any(not use.location.startswith("weight") for use in transform.apply):
            raise Error(
                f"The transform '{name:.40}' rotates activations at run time, which llama.cpp cannot do. "
                "Convert the model that it was quantized from."
            )


def _integers(module: Module, weights: _Numbers) -> Source:
    bits, outer = weights.num_bits, module.shape[:-1]
    scales = grid(module, "weight_scale", weights.block(module) or (module.outputs, module.inputs))
    is_packed = module.has("weight_packed")
    codes: Codes
    if is_packed:
        codes = AlongRows(
            module.part("weight_packed", "I32", (*outer, words_for(module.inputs, bits))), bits, module.inputs
        )
        if module.has("weight_shape"):
            shape = module.part("weight_shape", ("I64", "I32"), (len(module.shape),)).whole().tolist()
            if shape != list(module.shape):
                raise module.error(f"its weight_shape is {shape}, but the config implies {list(module.shape)}")
    else:
        codes = SignedBytes(module.part("weight", "I8", module.shape), bits)

    zeros: Codes | None = None
    if module.has("weight_zero_point") or not weights.symmetric:
        groups, rows = scales.scales.shape[-1], math.prod(outer)
        if module.dtype("weight_zero_point") == "I32" and (len(outer) == 1 or module.outputs * bits % 32 == 0):
            shape = (*outer[:-1], words_for(module.outputs, bits), groups)
            zeros = AcrossRows(module.part("weight_zero_point", "I32", shape), bits)
        elif scales.height == 1:
            stored = module.part("weight_zero_point", "I8", (*outer, groups), *([outer] if groups == 1 else []))
            zeros = SignedBytes(stored.reshaped(rows, groups), bits)
        elif module.part("weight_zero_point", "I8").whole().any():
            raise module.error("zero points that several rows share are not supported")

    order = None
    if module.has("weight_g_idx") or weights.actorder in ("group", "dynamic", True):
        order = module.part("weight_g_idx", ("I32", "I64"), (module.inputs,))
    return integers(module, codes, bits, scales, zeros, order if order and order.whole().max() >= 0 else None)
