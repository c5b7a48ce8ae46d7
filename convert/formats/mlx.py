"""MLX, as mlx-lm quantizes. `checkpoint/mlx.py` has by then given the tensors transformers' names."""

import math
from dataclasses import replace
from typing import Any

from gguf_tools.common.errors import Error
from gguf_tools.tensors.sources import Source

from ..checkpoint.raw import FLOATS, RawTensor
from .base import Format
from .keys import keys
from .layouts.affine import affine
from .layouts.codes import AlongRows
from .layouts.fp8 import fp8
from .layouts.grid import grid
from .layouts.mxfp4 import mxfp4
from .layouts.views import nvfp4_with_optional_scales, with_parts
from .module import StoredModule

_MODES = ("affine", "mxfp4", "nvfp4", "mxfp8")
_LAYER_KEYS = "bits group_size mode global_scale"
_LARGEST_NVFP4 = 6 * 448


class Mlx(Format):
    """Codes in 32-bit words. As in mlx-lm's loader, a layer's shapes and dtypes show its mode, bits and group size."""

    methods = ("mlx",)
    known_keys = keys(_LAYER_KEYS) | keys(_LAYER_KEYS, under="layers.*")

    def __init__(self, config: dict[str, Any], side_config: dict[str, Any]) -> None:
        layers = {name: value for name, value in config.items() if _is_layer(name, value)}
        defaults = {name: value for name, value in config.items() if name not in layers}
        super().__init__(defaults, {"layers": layers})
        for settings in (defaults, *layers.values()):
            if isinstance(settings, dict) and (settings.get("mode") or "affine") not in _MODES:
                raise Error(
                    f"MLX's quantization mode '{settings['mode']!s:.40}' is not supported, only {', '.join(_MODES)}. "
                    "Convert the model that it was quantized from."
                )

    def decode(self, module: StoredModule) -> Source:
        """The module's weight, or its floats if it was left as it is. Activations are never quantized."""
        if module.dtype("weight") != "U32":
            return module.floats()
        words, scales = module.part("weight", "U32"), module.part("scales", (*FLOATS, "U8"))
        bits, spare = divmod(32 * math.prod(words.shape[-1:]), module.inputs)
        groups = math.prod(scales.shape[-1:])
        has_rows = words.shape[:-1] == scales.shape[:-1] == module.shape[:-1]
        if not has_rows or spare or not 1 <= bits <= 8 or not groups or module.inputs % groups:
            raise module.error(
                f"its weight is {words.description} and its scales are {scales.description}, which do not give the "
                f"config's shape {list(module.shape)}"
            )
        block = (1, module.inputs // groups)
        if scales.dtype == "U8":
            return _small_floats(module, words, scales, bits, block[1])
        codes = AlongRows(words, bits, module.inputs)
        module.part("biases", FLOATS, scales.shape)
        return affine(module, codes, bits, grid(module, "scales", block), grid(module, "biases", block))


def _is_layer(name: str, value: object) -> bool:
    """The settings of single layers lie among the defaults, under the layers' names."""
    if isinstance(value, dict):
        return not value.keys().isdisjoint(_LAYER_KEYS.split())
    return isinstance(value, bool) and ("." in name or name == "lm_head")


def _small_floats(module: StoredModule, words: RawTensor, scales: RawTensor, bits: int, group: int) -> Source:
    """MXFP4, NVFP4 or MXFP8."""
    shape = (*words.shape[:-1], 4 * words.shape[-1])
    codes = replace(words, dtype="F8_E4M3" if bits == 8 else "U8", shape=shape)
    layer = with_parts(module, weight=codes, weight_scale=scales)
    if (bits, group) == (4, 32):
        return mxfp4(layer, "weight", a4=False)
    if (bits, group) == (8, 32):
        return fp8(layer, "weight_scale", (1, group))
    if (bits, group) == (4, 16):
        peaks = module.scale("global_scale") if module.has("global_scale") else ()  # each matrix's largest value
        return nvfp4_with_optional_scales(layer, tuple(peak / _LARGEST_NVFP4 for peak in peaks), None, a4=False)
    raise module.error(f"no mode of MLX has {bits}-bit floats in groups of {group}")
