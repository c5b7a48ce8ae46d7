"""The tensors that each of ModelOpt's algorithms stores. `modelopt.py` finds a module's algorithm in the config."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gguf_tools.container.types import BY_NAME, GgmlType
from gguf_tools.tensors.operations import transpose
from gguf_tools.tensors.sources import Source

from ..checkpoint.raw import FLOATS
from .layouts.adjusted import plus_low_rank, times_columns
from .layouts.codes import AcrossRows, SignedBytes
from .layouts.fp8 import fp8
from .layouts.ggml import ggml_blocks
from .layouts.grid import grid
from .layouts.integers import integers
from .layouts.mxfp4 import mxfp4
from .layouts.nvfp4 import nvfp4
from .module import StoredModule


@dataclass(frozen=True)
class ModuleScheme:
    """What the config says of one module, beyond its algorithm."""

    a4: bool  # it was calibrated for 4-bit activations
    group_size: int | None


def _nvfp4(module: StoredModule, scheme: ModuleScheme) -> Source:
    scale, input_scale = module.scale("weight_scale_2"), module.activation_scale("input_scale")
    if scheme.a4 and input_scale is None:
        module.notes.append("there is no input_scale, so it runs as W4A8, though the config has 4-bit activations.")
    return nvfp4(module, "weight", scale, input_scale, a4=scheme.a4, group=scheme.group_size or 16)


def _nvfp4_for_fp8(module: StoredModule, scheme: ModuleScheme) -> Source:
    """Its kernel takes groups of 32, but ModelOpt can export 16 too."""
    has_groups_of_32 = math.prod(module.stored_shape("weight_scale")) * 32 == math.prod(module.shape)
    return _nvfp4(module, ModuleScheme(a4=False, group_size=scheme.group_size or (32 if has_groups_of_32 else 16)))


def _mxfp4(module: StoredModule, scheme: ModuleScheme) -> Source:
    _require_group_size(module, scheme, 32)
    return mxfp4(module, "weight", a4=scheme.a4)


def _fp8(module: StoredModule, _scheme: ModuleScheme) -> Source:
    return fp8(module, "weight_scale", None, module.activation_scale("input_scale"))


def _fp8_rows(module: StoredModule, _scheme: ModuleScheme) -> Source:
    # A channel is an entry of the first axis, which in fused experts is a whole expert.
    is_by_expert = len(module.shape) == 3 and math.prod(module.stored_shape("weight_scale")) == module.shape[0]
    return fp8(module, "weight_scale", None if is_by_expert else (1, module.inputs))


def _mxfp8(module: StoredModule, scheme: ModuleScheme) -> Source:
    part = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"  # both multiply
    return fp8(module, part, (1, scheme.group_size or 32))


def _fp8_blocks(module: StoredModule, scheme: ModuleScheme) -> Source:
    side = scheme.group_size or 128
    return fp8(module, "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale", (side, side))


def _int8(module: StoredModule, _scheme: ModuleScheme) -> Source:
    codes = SignedBytes(module.part("weight", "I8", module.shape))
    return integers(module, codes, 8, grid(module, "weight_scale", (1, module.inputs)))


def _int4(module: StoredModule, scheme: ModuleScheme) -> Source:
    module.skip("weight_scale_2")  # W4A8's kernel passes through FP8 with it; the weights do not depend on it
    words = module.part("weight", "U8", (*module.shape[:-2], module.outputs // 2, module.inputs))
    groups = math.prod(module.part("weight_scale", FLOATS).shape[-1:])
    stored_size = max(module.inputs // max(groups, 1), 1)  # an empty scale is refused for its shape, just below
    scales = grid(module, "weight_scale", (1, scheme.group_size or stored_size))
    if module.outputs % 2 or module.inputs % groups:
        raise module.error(f"INT4 needs an even number of rows, and rows that its {groups} groups divide")
    return integers(module, AcrossRows(words, 4, flip=8), 4, scales)


def _ggml(kind: GgmlType, module: StoredModule, scheme: ModuleScheme) -> Source:
    _require_group_size(module, scheme, kind.block)
    return ggml_blocks(module, kind)


def _require_group_size(module: StoredModule, scheme: ModuleScheme, size: int) -> None:
    if scheme.group_size not in (None, size):
        raise module.error(f"the config's group_size is {scheme.group_size}, but its weight_scale covers {size} values")


@dataclass(frozen=True)
class QuantAlgo:
    """What one value of `quant_algo` means. Two names with equal entries are the same algorithm."""

    dtype: str  # of the stored weight
    decoder: Callable[[StoredModule, ModuleScheme], Source]
    a4: bool = False  # it is meant for 4-bit activations
    has_low_rank: bool = False  # SVDQuant's correction must be there


_GGML_TYPES = ("Q8_0", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S")
ALGORITHMS = {
    "NVFP4": QuantAlgo("U8", _nvfp4, a4=True),
    "NVFP4_AWQ": QuantAlgo("U8", _nvfp4, a4=True),
    "NVFP4_SVD": QuantAlgo("U8", _nvfp4, a4=True, has_low_rank=True),
    "W4A16_NVFP4": QuantAlgo("U8", _nvfp4),
    "W4A8_NVFP4_FP8": QuantAlgo("U8", _nvfp4_for_fp8),
    "MXFP4": QuantAlgo("U8", _mxfp4, a4=True),
    "W4A16_MXFP4": QuantAlgo("U8", _mxfp4),
    "W4A8_MXFP4_FP8": QuantAlgo("U8", _mxfp4),
    "FP8": QuantAlgo("F8_E4M3", _fp8),
    "FP8_PER_CHANNEL_PER_TOKEN": QuantAlgo("F8_E4M3", _fp8_rows),
    "MXFP8": QuantAlgo("F8_E4M3", _mxfp8),
    "FP8_PB_WO": QuantAlgo("F8_E4M3", _fp8_blocks),
    "FP8_PB": QuantAlgo("F8_E4M3", _fp8_blocks),
    "FP8_BLOCK_SCALES": QuantAlgo("F8_E4M3", _fp8_blocks),
    "W8A16": QuantAlgo("I8", _int8),
    "W8A8_SQ_PER_CHANNEL": QuantAlgo("I8", _int8),
    "W4A16_AWQ": QuantAlgo("U8", _int4),
    "W4A8_AWQ": QuantAlgo("U8", _int4),
    **{name: QuantAlgo("U8", partial(_ggml, BY_NAME[name])) for name in _GGML_TYPES},
}
# ModelOpt's internal names, which some of its exports have too.
OTHER_NAMES = {
    "NVFP4_SVDQUANT": "NVFP4_SVD",
    "FP8_PC_PT": "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_REAL": "FP8_PB",
    "INT8_WO": "W8A16",
    "INT8_SQ": "W8A8_SQ_PER_CHANNEL",
    "INT4_AWQ": "W4A16_AWQ",
}


def weight_of(module: StoredModule, algorithm: QuantAlgo, scheme: ModuleScheme) -> Source:
    """The matrix that a packed module multiplies its input by. Raises `Error` if its tensors do not fit."""
    return _adjusted(module, _decoded(module, algorithm, scheme), algorithm)


def _decoded(module: StoredModule, algorithm: QuantAlgo, scheme: ModuleScheme) -> Source:
    """The module's stored weight.

    ModelOpt turns gpt-oss's and Llama 4's experts before it quantizes them only for NVFP4 and FP8 by channel. Its other
    formats have groups along the outputs, where no GGUF type has them.
    """
    if module.is_transposed and len(module.shape) == 3 and algorithm.decoder is not _fp8_rows:
        weight, scales = module.stored_shape("weight"), module.stored_shape("weight_scale")
        has_scales_for_each_input = len(scales) == 3 and scales[1] == module.inputs
        has_an_axis_for_blocks = len(weight) > 3 or len(scales) > 3
        if has_scales_for_each_input or has_an_axis_for_blocks:
            return transpose(algorithm.decoder(module.as_stored(), scheme))
    return algorithm.decoder(module, scheme)


def _adjusted(module: StoredModule, source: Source, algorithm: QuantAlgo) -> Source:
    """The layer computes (W + B A) (s * x), with s its `pre_quant_scale`."""
    module.skip("input_scale")
    in_quantizer = "weight_quantizer._svdquant_lora"
    low_rank = in_quantizer if module.has(f"{in_quantizer}_a") else "svdquant_lora"
    if algorithm.has_low_rank or module.has(f"{low_rank}_a"):
        rank = math.prod(module.part(f"{low_rank}_a", FLOATS).shape[:1])
        down = module.part(f"{low_rank}_a", FLOATS, (rank, module.inputs))
        up = module.part(f"{low_rank}_b", FLOATS, (module.outputs, rank))
        source = plus_low_rank(source, up, down, 1.0, "a low-rank correction is added to it")
    if module.has("pre_quant_scale"):
        factors = module.part("pre_quant_scale", FLOATS, (module.inputs,))
        if (factors.floats() != 1).any():
            source = times_columns(source, factors, "its pre_quant_scale multiplies its columns")
    return source
