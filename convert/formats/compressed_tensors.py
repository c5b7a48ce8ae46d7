"""compressed-tensors, as llm-compressor writes it."""

import math
from collections.abc import Iterable
from typing import Any

from pydantic import Field

from gguf_tools.common.errors import Error
from gguf_tools.storage.documents import Document, validated
from gguf_tools.tensors.sources import Source

from ..checkpoint.fields import Size
from ..checkpoint.names import aliases, canonical, expression
from ..checkpoint.raw import FLOATS, NUMPY_TYPES, RawTensor
from ..checkpoint.stacked_experts import unstack_experts
from .base import Format
from .keys import CONFIG_GROUPS, keys
from .layouts.codes import AcrossRows, AlongRows, Codes, SignedBytes, words_for
from .layouts.e5m3 import fp4_e5m3
from .layouts.float_codes import holds_codes, times_scales
from .layouts.fp8 import fp8
from .layouts.grid import ScaleGrid, grid
from .layouts.integers import integers
from .layouts.mxfp4 import mxfp4
from .layouts.nvfp4 import nvfp4
from .module import StoredModule

_E5M3 = "nvfp4-e5m3-pack-quantized"  # auto-round's
_UNREAD_FORMATS = ("lut-b", "mxfp6-pack-quantized")


class _QuantizationArgs(Document):
    num_bits: int = Field(8, ge=1, le=32)
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = Field(None, ge=-1)
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None

    def block(self, module: StoredModule) -> tuple[int, int] | None:
        """What one scale covers; None is the whole matrix."""
        if self.block_structure:
            return self.block_structure
        if self.group_size and self.group_size > 0:
            return 1, min(self.group_size, module.inputs)
        if self.strategy == "channel" or self.group_size == -1:
            return 1, module.inputs
        return None

    def fits(self, module: StoredModule) -> bool:
        """Whether the module's codes and scales have the type and shape that these settings give."""
        dtype = module.dtype("weight_packed") or module.dtype("weight")
        if dtype == "I32":
            words = (words_for(module.inputs, self.num_bits),)
            has_codes = self.type == "int" and module.stored_shape("weight_packed")[-1:] == words
        elif self.type == "int":
            has_codes = dtype in ("I8", *FLOATS)
        else:
            has_codes = dtype in {4: ("U8",), 8: ("F8_E4M3", *FLOATS)}.get(self.num_bits, ())
        height, width = self.block(module) or (module.outputs, module.inputs)
        blocks = (*module.shape[:-2], -(-module.outputs // height), -(-module.inputs // width))
        stored = module.stored_shape("weight_scale")
        return has_codes and [size for size in stored if size != 1] == [size for size in blocks if size != 1]


class _QuantizationScheme(Document):
    targets: list[str] = []
    weights: _QuantizationArgs | None = None
    input_activations: _QuantizationArgs | None = None
    format: str | None = None

    @property
    def a4(self) -> bool:
        """Whether activations have 4 bits."""
        return self.input_activations is not None and self.input_activations.num_bits == 4


def _usual_schemes() -> list[_QuantizationScheme]:
    """What a config with no groups may stand for. The shapes of a module's codes and scales tell these apart."""
    fp4 = _QuantizationArgs(type="float", num_bits=4, group_size=16)
    weights = [fp4.model_copy(update={"group_size": 32})]
    spans: list[dict[str, Any]] = [{}, {"strategy": "channel"}, {"block_structure": (128, 128)}]
    spans += [{"group_size": size} for size in (16, 32, 64, 128, 256)]
    for kind, bits in [("float", 8), *(("int", bits) for bits in range(8, 1, -1))]:
        weights += [_QuantizationArgs(type=kind, num_bits=bits, **span) for span in spans]
    # NVFP4's activations count as 4-bit only where their scale is stored. MXFP4 stores nothing that would tell.
    return [
        _QuantizationScheme(weights=fp4, input_activations=fp4),
        *(_QuantizationScheme(weights=it) for it in weights),
    ]


class _TransformArgs(Document):
    location: str


class _TransformScheme(Document):
    apply: list[_TransformArgs] = []


class _TransformConfig(Document):
    config_groups: dict[str, _TransformScheme] = {}


class _CompressedTensorsSettings(Document):
    format: str | None = None
    config_groups: dict[str, _QuantizationScheme] | None = None
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: _TransformConfig | None = None


class CompressedTensors(Format):
    """Integers, NVFP4, MXFP4 and FP8. Each config group gives one scheme to the modules that it targets."""

    methods = ("compressed-tensors", "compressed_tensors", "sparseml")
    known_keys = CONFIG_GROUPS | keys(
        "format ignore sparsity_config transform_config quantization_status global_compression_ratio version"
        " provider recipe"
    )

    def __init__(self, config: dict[str, Any], side_config: dict[str, Any]) -> None:
        super().__init__(config, side_config)
        settings = validated(_CompressedTensorsSettings, config, "config.json's quantization_config")
        _refuse_extras(settings)
        self._format = settings.format
        self._groups = [group for group in (settings.config_groups or {}).values() if group.weights]
        self._usual = [] if settings.config_groups else _usual_schemes()
        targets = {target: group for group in self._groups for target in group.targets}
        self._named = {canonical(target): group for target, group in targets.items()}
        patterns = sorted(target for target in targets if target.startswith("re:"))
        self._matched = {expression(target.removeprefix("re:")): targets[target] for target in patterns}
        self._classes = {target: group for target, group in targets.items() if target[:1].isupper()}
        self._ignored = {canonical(target) for target in settings.ignore or []}

    def arranged(self, tensors: Iterable[RawTensor]) -> Iterable[RawTensor]:
        """The tensors, with stacked experts cut into the linear layers that were quantized."""
        return unstack_experts(tensors)

    def decode(self, module: StoredModule) -> Source:
        """The module's weight, in the scheme of its config group."""
        module.skip("input_scale", "input_global_scale")
        if not module.has("weight_packed") and module.dtype("weight") in FLOATS:
            return self._floats(module)
        group = self._group_of(module)
        assert group.weights
        if _E5M3 in (group.format, self._format) and group.weights.group_size == 16:
            return fp4_e5m3(module, 16)
        if group.weights.type == "int" and group.weights.num_bits <= 8:
            return _integers(module, group.weights)
        return _small_floats(module, group.weights, a4=group.a4)

    def _floats(self, module: StoredModule) -> Source:
        """Scales lie beside the original weights if they were saved before compression, and are then not needed.

        But `repack_moe` casts 8-bit codes to the model's dtype, and the config does not show which of the two it is.
        """
        stored = module.floats()
        if not module.has("weight_scale") or module.key in self._ignored:
            return stored
        if not holds_codes(stored):
            module.skip("weight_scale", "weight_zero_point", "weight_global_scale", "weight_g_idx")
            return stored
        weights = self._group_of(module).weights
        assert weights
        if module.is_transposed or not weights.symmetric:
            raise Error(
                f"{module.name} holds 8-bit codes that were cast to floats, in a layout that is not supported. "
                "Save the model without repack_moe()."
            )
        return times_scales(
            stored, grid(module, "weight_scale", weights.block(module) or (module.outputs, module.inputs))
        )

    def _group_of(self, module: StoredModule) -> _QuantizationScheme:
        """The group that the stored tensors fit. Targets only choose among several, since they may use other names."""
        if module.key in self._ignored or not (self._groups or self._usual):
            raise module.error("it is stored quantized, but the config's targets and ignore leave it unquantized")
        if self._usual:
            return self._implied_group(module)
        groups = self._groups
        if len(groups) > 1:  # if none fits, decoding says what is wrong
            groups = [group for group in groups if group.weights and group.weights.fits(module)] or groups
        if len(groups) == 1:
            return groups[0]
        is_calibrated = module.has("input_global_scale")
        return self._targeting(module, groups) or min(groups, key=lambda group: group.a4 != is_calibrated)

    def _targeting(self, module: StoredModule, groups: list[_QuantizationScheme]) -> _QuantizationScheme | None:
        """As in the library: a name comes before an expression, and that before a class."""
        for names in aliases(module.name):
            if (named := self._named.get(canonical(names[0]))) in groups:
                return named
            for pattern, group in self._matched.items():
                if any(pattern.match(name) for name in names) and group in groups:
                    return group
        classes = {name: group for name, group in self._classes.items() if group in groups}
        likely_class = "Embedding" if "embed" in module.key else "Linear"
        # A checkpoint does not record classes, so any other target is taken for a model's own kind of linear layer.
        others = (group for name, group in classes.items() if name != "Embedding")
        return classes.get(likely_class) or next(others, None)

    def _implied_group(self, module: StoredModule) -> _QuantizationScheme:
        for group in self._usual:
            # The number of scales does not give the size of groups whose last one is partial.
            if group.weights and group.weights.fits(module) and module.inputs % (group.weights.group_size or 1) == 0:
                return group
        raise Error(
            f"{module.name}: the quantization config has no config_groups, and the stored tensors fit no usual scheme. "
            "Add the config_groups that it was quantized with, or download the checkpoint again."
        )


def _refuse_extras(settings: _CompressedTensorsSettings) -> None:
    layout = (settings.sparsity_config or {}).get("format", "dense")
    if settings.format == "marlin-24":
        layout = settings.format
    if layout != "dense":
        raise Error(f"The sparse layout '{layout!s:.40}' is not supported. Save with disable_sparse_compression=True.")
    for name in (settings.format, *(group.format for group in (settings.config_groups or {}).values())):
        if name in _UNREAD_FORMATS:
            raise Error(f"The format '{name}' is not supported. Convert the model that it was quantized from.")
    for name, transform in (settings.transform_config or _TransformConfig()).config_groups.items():
        if any(not use.location.startswith("weight") for use in transform.apply):
            raise Error(
                f"The transform '{name:.40}' rotates activations at run time, which llama.cpp cannot do. "
                "Convert the model that it was quantized from."
            )


def _small_floats(module: StoredModule, weights: _QuantizationArgs, *, a4: bool) -> Source:
    """NVFP4, MXFP4 or FP8."""
    if module.has("weight_zero_point") and module.part("weight_zero_point", tuple(NUMPY_TYPES)).whole().any():
        raise module.error("it holds floats, but has zero points")
    if weights.num_bits == 4 and weights.group_size == 16:
        scale = module.scale("weight_global_scale", inverse=True)
        input_scale = module.activation_scale("input_global_scale", inverse=True)
        return nvfp4(module, "weight_packed", scale, input_scale, a4=a4)
    if weights.num_bits == 4 and weights.group_size == 32:
        return mxfp4(module, "weight_packed", a4=a4)
    if weights.num_bits == 8:
        block = weights.block(module)
        input_scale = None if block else module.activation_scale("input_scale")
        return fp8(module, "weight_scale", block, input_scale)
    raise Error(
        f"{module.name}: {weights.num_bits}-bit {weights.type:.20} weights in groups of {weights.group_size} are "
        "not supported. Convert the model that it was quantized from."
    )


def _integers(module: StoredModule, weights: _QuantizationArgs) -> Source:
    bits = weights.num_bits
    scales = grid(module, "weight_scale", weights.block(module) or (module.outputs, module.inputs))
    codes = _codes(module, bits)
    zeros = None
    if module.has("weight_zero_point") or not weights.symmetric:
        zeros = _zero_points(module, bits, scales)
    return integers(module, codes, bits, scales, zeros, _activation_order(module, weights))


def _codes(module: StoredModule, bits: int) -> Codes:
    if not module.has("weight_packed"):
        return SignedBytes(module.part("weight", "I8", module.shape), bits)
    words = module.part("weight_packed", "I32", (*module.shape[:-1], words_for(module.inputs, bits)))
    if module.has("weight_shape"):
        shape = module.part("weight_shape", ("I64", "I32"), (len(module.shape),)).whole().tolist()
        if shape != list(module.shape):
            raise module.error(f"its weight_shape is {shape}, but the config implies {list(module.shape)}")
    return AlongRows(words, bits, module.inputs)


def _zero_points(module: StoredModule, bits: int, scales: ScaleGrid) -> Codes | None:
    outer = module.shape[:-1]
    groups = scales.scales.shape[-1]
    # Packed zero points are read as one run of rows, so padding between two matrices cannot be skipped.
    is_one_run = len(outer) == 1 or module.outputs * bits % 32 == 0
    if module.dtype("weight_zero_point") == "I32" and is_one_run:
        shape = (*outer[:-1], words_for(module.outputs, bits), groups)
        return AcrossRows(module.part("weight_zero_point", "I32", shape), bits)
    if scales.height == 1:
        shapes = [(*outer, groups)]
        if groups == 1:
            shapes.append(outer)
        stored = module.part("weight_zero_point", "I8", *shapes)
        return SignedBytes(stored.reshaped(math.prod(outer), groups), bits)
    if module.part("weight_zero_point", "I8").whole().any():
        raise module.error("zero points that several rows share are not supported")
    return None


def _activation_order(module: StoredModule, weights: _QuantizationArgs) -> RawTensor | None:
    """The group of each column, if the producer reordered them."""
    if not module.has("weight_g_idx") and weights.actorder not in ("group", "dynamic", True):
        return None
    order = module.part("weight_g_idx", ("I32", "I64"), (module.inputs,))
    is_set = order.whole().max() >= 0  # the library fills it with -1 until it is calibrated
    return order if is_set else None
