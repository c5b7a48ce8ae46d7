"""GPTQ, AWQ and auto-round, which all store integers as `qweight`, `qzeros` and `scales`, inputs first.

auto-round has FP4 and FP8 layers too, under the same config.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from gguf_tools.common.errors import Error
from gguf_tools.common.limits import MAX_DIMENSION
from gguf_tools.storage.documents import Document, validated
from gguf_tools.tensors.sources import Source

from ..checkpoint.fields import Size
from ..checkpoint.names import aliases, canonical, expression, lineage
from ..checkpoint.raw import FLOATS
from .base import Format
from .keys import keys
from .layouts.codes import AcrossRows, AlongRows, Codes, words_for
from .layouts.e5m3 import fp4_e5m3
from .layouts.fp8 import fp8
from .layouts.grid import ScaleGrid
from .layouts.integers import integers, uniform_zero
from .layouts.mxfp4 import mxfp4
from .layouts.nvfp4 import nvfp4
from .module import StoredModule

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of eight neighbouring rows stands in their word
_REGEX_CHARACTERS = frozenset("*+[(|$\\")
_Group = Annotated[int, Field(ge=-1, le=MAX_DIMENSION)]  # -1 is one group for the whole row
_Span = _Group | tuple[Size, Size]  # auto-round's FP8 also has blocks, and 0 for the whole matrix
_FLOAT_TYPES = ("nv_fp", "nvfp4", "mx_fp", "fp")  # how auto-round's `data_type` begins
# GPTQModel subtracts one from all zero points of a word at once, so a zero point of 0 borrows from its neighbour.
_ONE_IN_EACH_CODE = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}
# 3-bit codes straddle words. Before this release, GPTQModel subtracted these three words in turn from them.
_FIXED_3_BITS = (6, 1, 0)
_OLD_3_BIT_WORDS = (0x24924924, 0x92492492, 0x49249249)

_READ = """bits w_bit group_size q_group_size sym desc_act static_groups data_type checkpoint_format format
    is_marlin_format version packing_format backend meta act_bits"""
# The stored tensors show these.
_SHOWN_BY_TENSORS = """method zero_point pack_dtype lm_head modules_to_not_convert modules_in_block_to_quantize
    block_name_to_quantize to_quant_block_names quant_block_list supported_types quant_lm_head fmt weight_block_size"""
# How the codes were chosen.
_CALIBRATION = """damp_percent damp_auto_increment true_sequential act_group_aware mse dataset tokenizer batch_size
    pad_token_id model_seqlen module_name_preceding_first_block cache_block_outputs model_name_or_path
    model_file_base_name provider autoround_version amp iters lr minmax_lr nsamples n_samples seqlen scale_dtype seed
    enable_quanted_input enable_minmax_tuning enable_norm_bias_tuning enable_alg_ext enable_torch_compile
    gradient_accumulate_steps low_gpu_mem_usage low_cpu_mem_usage train_bs disable_opt_rtn
    super_bits super_group_size"""
# How the producer's own kernels run. They may round activations, which llama.cpp does in its own way.
_KERNELS = """use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse fuse_max_seq_len
    modules_to_fuse act_group_size act_sym act_dynamic act_data_type activation_scheme static_kv_dtype
    static_kv_granularity static_attention_dtype static_attention_granularity"""


class _GptqLayout(StrEnum):
    GPTQ = "gptq"  # stores each zero point minus one
    GPTQ_V2 = "gptq_v2"  # stores each zero point as it is
    AWQ_GEMM = "gemm"  # packs eight outputs into a word, where GPTQ packs inputs


class _GptqOverride(Document):
    bits: int | None = None
    group_size: _Span | None = None
    sym: bool | None = None
    data_type: str | None = None
    act_bits: int | None = None


class _GptqSettings(Document):
    quant_method: str = "gptq"
    bits: int = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: _Span = Field(-1, validation_alias=AliasChoices("group_size", "q_group_size"))
    sym: bool | None = None
    desc_act: bool | None = None
    static_groups: bool | None = None
    data_type: str = "int"
    act_bits: int | None = None
    checkpoint_format: str | None = Field(None, validation_alias=AliasChoices("checkpoint_format", "format"))
    is_marlin_format: bool = False
    version: str | None = None
    packing_format: Any = Field(None, validation_alias=AliasChoices("packing_format", "backend"))
    meta: dict[str, Any] | None = None  # GPTQModel's; `quantizer` lists the tools and their versions
    dynamic: dict[str, _GptqOverride | bool] | None = None  # GPTQModel's: "+:" or "-:", then an expression
    extra_config: dict[str, _GptqOverride] | None = None  # auto-round's: a name or an expression


@dataclass(frozen=True)
class _PatternOverride:
    matches: Callable[[str], object]
    override: _GptqOverride


class Gptq(Format):
    """Integers of 2 to 8 bits in 32-bit words, with a scale and a zero point for each group; or small floats."""

    methods = ("gptq", "awq", "auto-round", "auto_round", "intel/auto-round")
    side_files = ("quantize_config.json", "quant_config.json", "quantization_config.json")
    known_keys = (
        keys(f"{_READ} {_SHOWN_BY_TENSORS} {_CALIBRATION} {_KERNELS}")
        | keys(f"bits group_size sym desc_act pack_dtype {_CALIBRATION}", under="dynamic.*")
        | keys(f"bits group_size sym data_type act_bits {_CALIBRATION} {_KERNELS}", under="extra_config.*")
    )

    def __init__(self, config: dict[str, Any], side_config: dict[str, Any]) -> None:
        super().__init__(config, side_config)
        self._settings = settings = validated(_GptqSettings, side_config | config, "The quantization config")
        is_early_awq = "w_bit" in side_config and not config  # it names neither a method nor a layout
        layout = _GptqLayout.AWQ_GEMM if is_early_awq else _layout_name(settings)
        self._layout_name = layout
        if not settings.data_type.startswith(_FLOAT_TYPES):
            self._layout(settings.data_type)  # so that it is refused once, and not for each module
        self._by_name = {canonical(name): override for name, override in (settings.extra_config or {}).items()}
        self._by_pattern = _pattern_overrides(settings)

    def decode(self, module: StoredModule) -> Source:
        """The module's quantized weight, or its floats if the producer skipped it."""
        if module.has("weight_scale") or module.has("weight_scale_inv") or module.has("weight_packed"):
            return self._small_floats(module.as_linear())
        if not any(module.has(part) for part in ("qweight", "qzeros", "scales")):
            return module.floats()
        module = module.as_linear()
        _skip_zero_bias(module)
        settings, override = self._settings, self._override(module)
        bits = override.bits or settings.bits
        group_size = override.group_size or settings.group_size
        layout = self._layout(override.data_type or settings.data_type)
        is_symmetric = settings.sym if override.sym is None else override.sym

        holds_bits = bits == 4 if layout is _GptqLayout.AWQ_GEMM else 2 <= bits <= 8
        if len(module.shape) != 2 or not holds_bits or isinstance(group_size, tuple):
            raise module.error(f"the {layout} layout does not hold {bits}-bit codes of shape {[*module.shape]}")
        outputs, inputs = module.shape
        width = min(group_size, inputs) if group_size > 0 else inputs
        groups = -(-inputs // width)
        stored_scales = module.part("scales", FLOATS, (groups, outputs))
        scales = ScaleGrid(stored_scales.transposed(), height=1, width=width, matrix_rows=outputs)
        codes, zeros = self._codes_and_zeros(module, layout, bits, groups)
        if is_symmetric:
            self._check_zero_points(module, zeros, bits)

        order = None
        needs_order = settings.desc_act and not settings.static_groups and groups > 1
        if needs_order or module.has("g_idx"):
            order = module.part("g_idx", ("I32", "I64"), (inputs,))
        return integers(module, codes, bits, scales, zeros, order)

    def _layout(self, data_type: str) -> _GptqLayout:
        """How integers are packed. Raises `Error` if the config names a layout or a type that is not read."""
        if self._layout_name not in list(_GptqLayout) or not data_type.startswith("int"):
            raise Error(
                f"The {self._settings.quant_method} layout '{self._layout_name:.40}' with {data_type:.40} weights is "
                "not supported. Export integers as gptq, gptq_v2 or AWQ's gemm, or floats as NVFP4, MXFP4 or FP8."
            )
        return _GptqLayout(self._layout_name)

    def _small_floats(self, module: StoredModule) -> Source:
        """auto-round's NVFP4, MXFP4, MXFP8 and FP8."""
        settings, override = self._settings, self._override(module)
        data_type, bits = override.data_type or settings.data_type, override.bits or settings.bits
        group = settings.group_size if override.group_size is None else override.group_size
        a4 = (override.act_bits or settings.act_bits) == 4
        module.skip("input_scale", "input_global_scale")
        if bits == 4 and data_type == "nvfp4_v2" and isinstance(group, int):
            return fp4_e5m3(module, group)
        if bits == 4 and data_type.startswith("nv_fp") and isinstance(group, int) and group > 0:
            scale = module.scale("weight_global_scale", inverse=True)
            input_scale = module.activation_scale("input_global_scale", inverse=True)
            return nvfp4(module, "weight_packed", scale, input_scale, a4=a4, group=group)
        if bits == 4 and data_type.startswith("mx_fp"):
            return mxfp4(module, "weight_packed", a4=a4)
        if bits == 8 and data_type.startswith(("mx_fp", "fp")) and module.dtype("weight") != "F8_E5M2":
            if isinstance(group, tuple):
                return fp8(module, "weight_scale_inv", group)
            if group:
                return fp8(module, "weight_scale", (1, group if group > 0 else module.inputs))
            return fp8(module, "weight_scale", None, module.activation_scale("input_scale"))
        raise Error(
            f"{module.name}: {bits}-bit {data_type:.40} weights in groups of {group} are not supported. "
            "Convert the model that it was quantized from."
        )

    def _codes_and_zeros(
        self, module: StoredModule, layout: _GptqLayout, bits: int, groups: int
    ) -> tuple[Codes, Codes]:
        outputs, inputs = module.shape
        zero_words = module.part("qzeros", "I32", (groups, words_for(outputs, bits))).transposed()
        if layout is _GptqLayout.AWQ_GEMM:
            if outputs % len(_AWQ_PLACES):
                raise module.error(f"AWQ packs rows in eights, but it has {outputs}")
            words = module.part("qweight", "I32", (inputs, words_for(outputs, bits))).transposed()
            return AcrossRows(words, bits, _AWQ_PLACES), AcrossRows(zero_words, bits, _AWQ_PLACES)
        words = module.part("qweight", "I32", (words_for(inputs, bits), outputs)).transposed()
        codes = AlongRows(words, bits, inputs)
        if layout is _GptqLayout.GPTQ_V2:
            return codes, AcrossRows(zero_words, bits)
        if bits in _ONE_IN_EACH_CODE:
            return codes, AcrossRows(zero_words, bits, added_words=(_ONE_IN_EACH_CODE[bits],))
        if bits == 3 and _is_by_old_gptqmodel(self._settings):
            return codes, AcrossRows(zero_words, bits, added_words=_OLD_3_BIT_WORDS)
        return codes, AcrossRows(zero_words, bits, offset=1)

    def _check_zero_points(self, module: StoredModule, zeros: Codes, bits: int) -> None:
        """Symmetric zero points that are all off by one show that gptq and gptq_v2 were confused."""
        middle = 1 << (bits - 1)
        zero = uniform_zero(module, zeros)
        if zero in (middle - 1, middle + 1):
            raise Error(
                f"{module.name}: the config says symmetric, but read as {self._layout_name} its zero points are "
                f"{zero}, not {middle}. Correct checkpoint_format in the quantization config: gptq or gptq_v2."
            )

    def _override(self, module: StoredModule) -> _GptqOverride:
        """The settings under the module's name or its nearest parent's, else under the first pattern that matches."""
        for names in islice(aliases(module.name), 2) if self._by_name or self._by_pattern else ():  # stored, loaded
            found = [self._by_name[name] for name in lineage(canonical(names[0])) if name in self._by_name]
            found += [entry.override for entry in self._by_pattern if any(map(entry.matches, names))]
            # The module is stored quantized, so an entry for floats, such as `mlp.gate`, meant another.
            if override := next((each for each in found if (each.bits or 0) < 16), None):
                return override
        return _GptqOverride()


def _skip_zero_bias(module: StoredModule) -> None:
    """AutoGPTQ saves a bias of zeros for a layer that has none. A family that has the bias still takes it."""
    bias = module.tensors.get(f"{module.key}.bias")
    if bias and bias.dtype in FLOATS and not bias.floats().any():
        module.skip("bias")


def _is_by_old_gptqmodel(settings: _GptqSettings) -> bool:
    tools = str((settings.meta or {}).get("quantizer"))
    version = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})\.(\d{1,9})", tools)
    return version is not None and tuple(map(int, version.groups())) < _FIXED_3_BITS


def _pattern_overrides(settings: _GptqSettings) -> list[_PatternOverride]:
    found = []
    for pattern, override in (settings.dynamic or {}).items():
        if isinstance(override, _GptqOverride) and not pattern.startswith("-:"):
            found.append(_PatternOverride(expression(pattern.removeprefix("+:")).match, override))
    for name, override in (settings.extra_config or {}).items():
        if not _REGEX_CHARACTERS.isdisjoint(name):
            found.append(_PatternOverride(expression(name).search, override))
    return found


def _layout_name(settings: _GptqSettings) -> str:
    """The layout that the config names, which may be one that we do not read."""
    method = settings.quant_method.lower()
    if method == "awq":
        return (settings.version or _GptqLayout.AWQ_GEMM).lower()
    if method == "gptq":
        if settings.is_marlin_format:
            return "marlin"
        return (settings.checkpoint_format or _GptqLayout.GPTQ).lower()

    # auto-round names the kernel that it packed for.
    packing = str(settings.packing_format or "auto")
    if "awq" in packing:
        return _GptqLayout.AWQ_GEMM
    if packing == "auto" or "gptq" in packing.replace("gptqmodel", ""):
        return _GptqLayout.GPTQ
    if packing == "auto_round" or packing.endswith(("gptqmodel", "exllamav2", "tritonv2")):
        return _GptqLayout.GPTQ_V2
    return packing
