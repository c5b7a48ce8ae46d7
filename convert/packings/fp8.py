"""FP8 weights: one E4M3 byte each."""

from gguf_tools.container.types import F8_E4M3
from gguf_tools.sources import Packing, Source

from ..formats.module import Module


def fp8(module: Module, scale_part: str, input_scale: tuple[float, ...] | None = None) -> Source:
    codes = module.part("weight", "F8_E4M3", module.shape)
    return codes.source(Packing(F8_E4M3, module.scale(scale_part), input_scale))
