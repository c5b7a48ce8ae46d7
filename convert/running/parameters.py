"""Find the checkpoint's weights for each parameter of transformers' model.

This does not go through our architectures' mapping, so that it is an independent reference for that.
"""

import re
from dataclasses import dataclass

import numpy as np
import torch

from gguf_tools.common.errors import Error
from gguf_tools.container import types
from gguf_tools.tensors.operations import take
from gguf_tools.tensors.sources import Source, row_spans

from ..checkpoint.names import canonical
from ..opening.mapped import SourceModel

# transformers' name for a part, and the one that published checkpoints have.
_RENAMES = (
    (".mlp.", ".block_sparse_moe."),
    (".router.weight", ".router.layer.weight"),
    (".experts.gate_up_proj", ".input_linear.weight"),
    (".experts.down_proj", ".output_linear.weight"),
    (".experts.", ".moe.experts."),
    ("LayerNorm.weight", "LayerNorm.gamma"),
    ("LayerNorm.bias", "LayerNorm.beta"),
)
# transformers fuses all experts into one parameter. These are the ways that checkpoints name each expert's parts.
_EXPERT_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
    "up_proj": (("up_proj",),),
}
_QKV = re.compile(r"self_attn\.([qkv])_proj")
_TIED = ("lm_head.weight", "embed_tokens.weight", "wte.weight", "embeddings.weight", "word_embeddings.weight")
_NARROW = {types.BF16: torch.bfloat16, types.F16: torch.float16}


def dtype_of(source: Source) -> torch.dtype:
    """The type in which its values go to a device, which widens them. Quantized ones are decoded here."""
    packing = source.packing
    return _NARROW.get(packing.type, torch.float32) if packing and packing.scale is None else torch.float32


def read_rows(source: Source, start: int, stop: int) -> torch.Tensor:
    """Rows in the type `dtype_of` the source, on the CPU."""
    dtype = dtype_of(source)
    values = source.floats(start, stop) if dtype == torch.float32 else source.blocks(start, stop).view(np.int16)
    return torch.from_numpy(np.require(values, requirements=["C", "A", "W"])).view(dtype)


@dataclass(frozen=True)
class Parameter:
    """One parameter of transformers' model, as the checkpoint's weights that make it up."""

    pieces: tuple[Source, ...]  # their rows, one after another, are the parameter's
    shape: tuple[int, ...]
    is_transposed: bool  # transformers holds its matrices with the inputs first
    is_interleaved: bool = False  # each expert's gate and up take turns along the outputs, as in gpt-oss
    is_by_expert: bool = False  # each piece is a stack of all experts, and they are joined within each expert
    cut_from: Source | None = None  # the stored weight, if the parameter is only some of its rows

    @property
    def size(self) -> int:
        """The number of values."""
        return sum(piece.rows * piece.row_length for piece in self.pieces)

    @property
    def dtype(self) -> torch.dtype:
        """The type in which it is read."""
        dtypes = set(map(dtype_of, self.pieces))
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    def read(self) -> torch.Tensor:
        """The whole parameter, on the CPU."""
        spans = [(piece, *span) for piece in self.pieces for span in row_spans(piece, types.F32)]
        return self._arranged(spans, self.shape)

    def read_expert(self, expert: int) -> torch.Tensor:
        """What `read()[expert]` would give, without reading the other experts."""
        experts = self.shape[0]
        if self.is_by_expert or len(self.pieces) < experts:
            shares = [(piece, piece.rows // experts) for piece in self.pieces]
            spans = [(piece, expert * rows, (expert + 1) * rows) for piece, rows in shares]
        else:
            count = len(self.pieces) // experts
            spans = [(piece, 0, piece.rows) for piece in self.pieces[expert * count : (expert + 1) * count]]
        return self._arranged(spans, self.shape[1:])

    def _arranged(self, spans: list[tuple[Source, int, int]], shape: tuple[int, ...]) -> torch.Tensor:
        """Rows of the pieces, in transformers' order. The result is no view."""
        sizes = [piece.row_length * (stop - start) for piece, start, stop in spans]
        values = torch.empty(sum(sizes), dtype=self.dtype)
        for part, span in zip(torch.split(values, sizes), spans, strict=False):
            part.copy_(read_rows(*span).view(-1))
        if self.is_by_expert and shape == self.shape:
            values = values.view(len(self.pieces), shape[0], -1).swapaxes(0, 1)
        if self.is_interleaved:
            values = values.reshape(self.shape[0] if shape == self.shape else 1, 2, shape[-1] // 2, -1).swapaxes(1, 2)
        if self.is_transposed:
            *experts, inputs, outputs = shape
            return values.reshape(*experts, outputs, inputs).mT.contiguous().detach()
        return values.reshape(shape).detach()


def find_parameter(name: str, shape: tuple[int, ...], source: SourceModel) -> Parameter:
    """The weights, among those taken from the checkpoint, for transformers' parameter of this name and shape.

    Raises `Error` if there are none.
    """
    taken, model_type, hints = source.taken, source.model_type, source.in_transformers
    for spelling in _spellings(canonical(name), hints.renames):
        if spelling in taken:
            is_transposed = taken[spelling].is_transposed and not hints.transposes_on_load
            return Parameter((taken[spelling].source,), shape, is_transposed)
        for ending, endings in hints.joined.items():
            names = [spelling.removesuffix(ending) + each for each in endings]
            if spelling.endswith(ending) and all(each in taken for each in names):
                return Parameter(tuple(taken[each].source for each in names), shape, is_transposed=False)
        for ending, endings in hints.joined_by_expert.items():
            names = [spelling.removesuffix(ending) + each for each in endings]
            if spelling.endswith(ending) and all(each in taken for each in names):
                stacks = tuple(taken[each].source for each in names)
                return Parameter(stacks, shape, is_transposed=False, is_by_expert=True)
        if hints.fused_qkv and (projection := _QKV.search(spelling)):
            whole = taken.get(spelling.replace(projection[0], hints.fused_qkv))
            if whole:
                return _part_of_qkv(whole.source, projection[1], shape)
        experts, _, fused = spelling.rpartition(".")
        is_bias = fused.endswith("_bias")
        kind = "bias" if is_bias else "weight"
        for parts in _EXPERT_PARTS.get(fused.removesuffix("_bias"), ()):
            names = [f"{experts}.{index}.{part}.{kind}" for index in range(shape[0]) for part in parts]
            if all(each in taken for each in names):
                return Parameter(
                    tuple(taken[each].source for each in names),
                    shape,
                    is_transposed=model_type in ("llama4_text", "gpt_oss") and not is_bias,
                    is_interleaved=model_type == "gpt_oss" and len(parts) == 2,
                )
    raise Error(f"transformers' model has {name}, which the checkpoint lacks. Try another version of transformers.")


def _part_of_qkv(whole: Source, letter: str, shape: tuple[int, ...]) -> Parameter:
    """Q, K or V out of a fused weight or bias. K and V are of one size, and come last."""
    size, total = shape[0], whole.shape[0]
    start = {"q": 0, "k": total - 2 * size, "v": total - size}[letter]
    part = take(whole, -len(shape), np.arange(start, start + size))
    return Parameter((part,), shape, is_transposed=False, cut_from=whole)


def _spellings(name: str, renames: tuple[tuple[str, str], ...]) -> list[str]:
    """The names that a checkpoint may have for a parameter, the likeliest first."""
    spellings = [name]
    for pattern, published in renames:
        spellings += [re.sub(pattern, published, spelling) for spelling in spellings if re.search(pattern, spelling)]
    if any(spelling in _TIED for spelling in spellings):
        spellings += _TIED
    for current, published in _RENAMES:
        spellings += [spelling.replace(current, published) for spelling in spellings if current in spelling]
    return spellings
