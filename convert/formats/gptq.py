"""GPTQ, AWQ and auto-round, which all store `qweight`, `qzeros` and `scales`, inputs first."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from gguf_tools.common.errors import Error
from gguf_tools.common.limits import MAX_DIMENSION
from gguf_tools.storage.documents import Document, validated
from gguf_tools.tensors.sources import Source

from ..checkpoint.names import canonical, expression, lineage, spellings
from ..checkpoint.raw import FLOATS
from .base import Format
from .layouts.codes import AcrossRows, AlongRows, Codes, words_for
from .layouts.grid import Grid
from .layouts.integers import integers, uniform_zero
from .module import Module

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
_Group = Annotated[int, Field(ge=-1, le=MAX_DIMENSION)]


class _Override(Document):
    bits: int | None = None
    group_size: _Group | None = None
    sym: bool | None = None


class _Settings(Document):
    quant_method: str = "gptq"
    bits: int = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: _Group = Field(-1, validation_alias=AliasChoices("group_size", "q_group_size"))
    sym: bool | None = None
    desc_act: bool | None = None
    static_groups: bool | None = None
    data_type: str = "int"
    checkpoint_format: str | None = Field(None, validation_alias=AliasChoices("checkpoint_format", "format"))
    is_marlin_format: bool = False
    version: str | None = None
    packing_format: Any = Field(None, validation_alias=AliasChoices("packing_format", "backend"))
    dynamic: dict[str, _Override | bool] | None = None  # GPTQModel's: "+:" or "-:", then an expression
    extra_config: dict[str, _Override] | None = None  # auto-round's: a name or an expression


class Gptq(Format):
    methods = ("gptq", "awq", "auto-round", "auto_round", "intel/auto-round")
    side_files = ("quantize_config.json", "quant_config.json", "quantization_config.json")

    def __init__(self, config: dict[str, Any], side_config: dict[str, Any]) -> None:
        super().__init__(config, side_config)
        self._settings = settings = validated(_Settings, side_config | config, "The quantization config")
        self._layout = "gemm" if "w_bit" in side_config and not config else _layout_of(settings)
        if self._layout not in ("gptq", "gptq_v2", "gemm") or not settings.data_type.startswith("int"):
            raise Error(
                f"The {settings.quant_method} layout '{self._layout:.40}' with {settings.data_type:.40} weights is not "
                "supported. Export integers as gptq, gptq_v2 or AWQ's gemm, or FP4 and FP8 as llm_compressor."
            )
        extra = settings.extra_config or {}
        self._named = {canonical(name): override for name, override in extra.items()}
        self._matched = [
            (expression(pattern.removeprefix("+:")).match, override)
            for pattern, override in (settings.dynamic or {}).items()
            if isinstance(override, _Override) and not pattern.startswith("-:")
        ]
        self._matched += [(expression(name).search, it) for name, it in extra.items() if set(name) & set("*+[(|$\\")]

    def decode(self, module: Module) -> Source:
        if not any(map(module.has, ("qweight", "qzeros", "scales"))):
            return module.floats()
        module, settings, override = module.as_linear(), self._settings, self._override(module)
        bits, group = override.bits or settings.bits, override.group_size or settings.group_size
        if len(module.shape) != 2 or not (bits == 4 if self._layout == "gemm" else 2 <= bits <= 8):
            raise module.error(f"the {self._layout} layout does not hold {bits}-bit codes of shape {[*module.shape]}")
        outputs, inputs = module.shape
        width = min(group, inputs) if group > 0 else inputs
        groups = -(-inputs // width)
        scales = Grid(module.part("scales", FLOATS, (groups, outputs)).transposed(), 1, width, outputs)
        zeros = AcrossRows(module.part("qzeros", "I32", (groups, words_for(outputs, bits))).transposed(), bits)
        codes: Codes
        if self._layout == "gemm":
            if outputs % len(_AWQ_PLACES):
                raise module.error(f"AWQ packs rows in eights, but it has {outputs}")
            zeros = replace(zeros, places=_AWQ_PLACES)
            codes = replace(zeros, words=module.part("qweight", "I32", (inputs, words_for(outputs, 4))).transposed())
        else:
            zeros = replace(zeros, offset=int(self._layout == "gptq"))
            words = module.part("qweight", "I32", (words_for(inputs, bits), outputs))
            codes = AlongRows(words.transposed(), bits, inputs)

        middle, is_symmetric = 1 << (bits - 1), settings.sym if override.sym is None else override.sym
        if is_symmetric and (zero := uniform_zero(module, zeros)) in (middle - 1, middle + 1):
            raise Error(
                f"{module.name}: the config says symmetric, but read as {self._layout} its zero points are {zero}, not "
                f"{middle}. Correct checkpoint_format in the quantization config: gptq or gptq_v2."
            )
        needs_order = settings.desc_act and not settings.static_groups and groups > 1
        order = module.part("g_idx", ("I32", "I64"), (inputs,)) if needs_order or module.has("g_idx") else None
        return integers(module, codes, bits, scales, zeros, order)

    def _override(self, module: Module) -> _Override:
        if named := [self._named[name] for name in lineage(module.key) if name in self._named]:
            return named[0]
        names = spellings(module.name)
        return next((override for match, override in self._matched if any(map(match, names))), _Override())


def _layout_of(settings: _Settings) -> str:
    """gptq stores each zero point minus one, and gptq_v2 as it is; gemm is AWQ's."""
    if settings.quant_method.lower() == "awq":
        return (settings.version or "gemm").lower()
    if settings.quant_method.lower() == "gptq":
        return "marlin" if settings.is_marlin_format else (settings.checkpoint_format or "gptq").lower()
    packing = str(settings.packing_format or "auto")
    if "awq" in packing:
        return "gemm"
    if packing == "auto" or "gptq" in packing.replace("gptqmodel", ""):
        return "gptq"
    return "gptq_v2" if packing == "auto_round" or packing.endswith(("gptqmodel", "exllamav2", "tritonv2")) else packing
