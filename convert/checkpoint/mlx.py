"""Undo what mlx-lm does to a model's tensors before it saves them, so that they are as transformers has them.

Each change is known by a name or a shape that only MLX gives. The files' own mark is lost when they are saved again.
"""

import re
from dataclasses import replace

import numpy as np

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error
from gguf_tools.storage.inputs import InMemory

from .names import canonical, mtp_names
from .raw import FLOATS, RawTensor

_STACKED = re.compile(
    r"(?P<block>.*)\.(switch_mlp|experts\.switch_glu|experts)\.(?P<part>(gate|up|down)_proj|fc1|fc2)"
    r"\.(?P<leaf>weight|scales|biases|global_scale)"
)
_PARTS = {"fc1": "up_proj", "fc2": "down_proj"}
_ADDS_ONE_TO_NORMS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_SHIFTED_NORM = re.compile(r"(norm|layers\.\d+\.((input|post_attention)_layernorm|self_attn\.[qk]_norm))\.weight")
_GPT2_MATRIX = re.compile(r".*\.(c_attn|c_proj|c_fc)\.weight")


def from_mlx(tensors: list[RawTensor], model_type: str, warnings: list[Diagnostic]) -> list[RawTensor]:
    """The tensors in transformers' layout. Other tools' come back as they are. Raises `Error` for Falcon-H1's."""
    if model_type == "falcon_h1" and any(map(_is_mlx_convolution, tensors)):
        raise Error("MLX has folded Falcon-H1's multipliers into these weights. Convert the original model.")
    quantized = _quantized_modules(tensors)
    if model_type in _ADDS_ONE_TO_NORMS and any(map(_is_mlx_convolution, tensors)):
        if mtp := mtp_names([tensor.name for tensor in tensors]):
            text = "The MTP layers are left out: nothing shows whether MLX added one to their norms."
            warnings.append(note("mtp-left-out", min(mtp), text))
        tensors = [_minus_one(it) if _is_shifted_norm(it) else it for it in tensors if it.name not in mtp]
    if model_type == "gpt2" and (quantized or _has_linear_layers(tensors)):
        # A quantized matrix is read as a linear layer, whoever made it.
        tensors = [it.transposed() if _GPT2_MATRIX.fullmatch(it.name) and it.dtype in FLOATS else it for it in tensors]
    return [restored for tensor in tensors for restored in _restored(tensor, quantized)]


def _quantized_modules(tensors: list[RawTensor]) -> set[str]:
    """The modules that have MLX's words of codes, and its scales."""
    scaled = {tensor.name.removesuffix(".scales") for tensor in tensors if tensor.name.endswith(".scales")}
    return scaled & {tensor.name.removesuffix(".weight") for tensor in tensors if tensor.dtype == "U32"}


def _restored(tensor: RawTensor, quantized: set[str]) -> list[RawTensor]:
    """A convolution with its axes in PyTorch's order, or stacked experts one by one. Both keep their bytes."""
    if _is_mlx_convolution(tensor):
        channels, kernel, _ = tensor.shape
        return [tensor.reshaped(channels, 1, kernel)]
    match = _STACKED.fullmatch(tensor.name)
    if match is None or not tensor.count or len(tensor.shape) != (1 if match["leaf"] == "global_scale" else 3):
        return [tensor]
    if tensor.name.rpartition(".")[0] not in quantized and (match["leaf"] != "weight" or tensor.dtype not in FLOATS):
        return [tensor]
    count, part = tensor.shape[0], _PARTS.get(match["part"], match["part"])
    experts = []
    for index in range(count):
        name = f"{match['block']}.experts.{index}.{part}.{match['leaf']}"
        offset = tensor.offset + index * (tensor.size // count)
        experts.append(replace(tensor, name=name, shape=tensor.shape[1:], offset=offset))
    return experts


def _is_mlx_convolution(tensor: RawTensor) -> bool:
    """MLX has the shape [channels, kernel, 1], and PyTorch [channels, 1, kernel]."""
    is_convolution = tensor.name.endswith((".conv1d.weight", ".conv.conv.weight"))
    if not is_convolution or len(tensor.shape) != 3 or tensor.is_transposed:
        return False
    return tensor.shape[1] > 1 and tensor.shape[2] == 1


def _is_shifted_norm(tensor: RawTensor) -> bool:
    return tensor.dtype in FLOATS and bool(_SHIFTED_NORM.fullmatch(canonical(tensor.name)))


def _minus_one(norm: RawTensor) -> RawTensor:
    values = norm.floats() - np.float32(1)
    return RawTensor(norm.name, "F32", norm.shape, InMemory(values.tobytes()), 0)


def _has_linear_layers(tensors: list[RawTensor]) -> bool:
    """Whether GPT-2's matrices are all floats, with the outputs first. Only the fused QKV shows which way they lie."""
    matrices = [tensor for tensor in tensors if _GPT2_MATRIX.fullmatch(tensor.name)]
    if not all(matrix.dtype in FLOATS and len(matrix.shape) == 2 for matrix in matrices):
        return False
    fused = [matrix.shape for matrix in matrices if ".c_attn." in matrix.name]
    return bool(fused) and all(rows == 3 * columns for rows, columns in fused)
