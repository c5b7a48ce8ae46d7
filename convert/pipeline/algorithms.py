"""ModelOpt's names for GGUF types, as a `quantized_layers` map has them."""

from typing import NamedTuple

from gguf_tools.container import types
from gguf_tools.container.types import GgmlType

MIXED = "MIXED_PRECISION"


class Precision(NamedTuple):
    """What a value of `quant_algo` asks of a GGUF weight."""

    type: GgmlType
    a4: bool = False  # its matmul may use 4-bit activations


_GGML_TYPES = (types.Q8_0, types.IQ1_S, types.IQ1_M, types.IQ2_XXS, types.IQ2_XS, types.IQ2_S)
# The names that mean just these types.
NAMES = {
    Precision(types.NVFP4, a4=True): "NVFP4",
    Precision(types.NVFP4): "W4A16_NVFP4",
    Precision(types.MXFP4, a4=True): "MXFP4",
    Precision(types.MXFP4): "W4A16_MXFP4",
    Precision(types.F8_E4M3): "FP8",
    **{Precision(kind): kind.name for kind in _GGML_TYPES},
}
# The others get the type that stores such weights, or else the nearest one of their size.
ALGORITHMS = {
    **{name: algorithm for algorithm, name in NAMES.items()},
    **dict.fromkeys(("NVFP4_AWQ", "NVFP4_SVD"), Precision(types.NVFP4, a4=True)),
    "W4A8_NVFP4_FP8": Precision(types.NVFP4),
    "W4A8_MXFP4_FP8": Precision(types.MXFP4),
    **dict.fromkeys(("FP8_PB", "FP8_PB_WO", "FP8_BLOCK_SCALES"), Precision(types.F8_E4M3)),
    **dict.fromkeys(("FP8_PER_CHANNEL_PER_TOKEN", "MXFP8"), Precision(types.F8_E4M3)),
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), Precision(types.Q8_0)),
    **dict.fromkeys(("W4A16_AWQ", "W4A8_AWQ"), Precision(types.Q4_0)),
}
