"""bitsandbytes. Each weight describes itself, so a module with no state is one that was skipped."""

import math
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from gguf_tools.codecs.coding import kernels
from gguf_tools.common.arrays import Floats
from gguf_tools.storage.documents import Document, parse_json, validated
from gguf_tools.tensors.sources import Source

from ..checkpoint.raw import FLOATS, NUMPY_TYPES, RawTensor
from .base import Format
from .layouts.codes import SignedBytes
from .layouts.grid import grid
from .layouts.integers import integers
from .module import Module

_STATES = {kind: f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")}


class _State(Document):
    shape: tuple[int, ...]
    blocksize: int = Field(ge=2, le=1 << 20, multiple_of=2)
    nested_blocksize: int | None = Field(None, ge=1, le=1 << 20)
    nested_offset: float | None = None


class BitsAndBytes(Format):
    methods = ("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit")

    def decode(self, module: Module) -> Source:
        if module.has("SCB") or (module.dtype("weight") == "I8" and not module.has("weight.absmax")):
            return _eight_bits(module.as_linear())
        if module.has("weight.absmax") or module.dtype("weight") == "U8" or any(map(module.has, _STATES.values())):
            return _four_bits(module.as_linear())
        return module.floats()


def _eight_bits(module: Module) -> Source:
    if module.has("weight_format") and module.part("weight_format", "U8", ()).whole():
        raise module.error("its weight is in a GPU's tiled layout, which bitsandbytes 0.42 and later do not save")
    codes = SignedBytes(module.part("weight", "I8", module.shape))
    return integers(module, codes, 8, grid(module, "SCB", (1, module.inputs), 1 / 127))


def _four_bits(module: Module) -> Source:
    kind = next((kind for kind, part in _STATES.items() if module.has(part)), "nf4")
    stored = module.part(_STATES[kind], "U8")
    if stored.size > 1 << 16:
        raise module.error(f"its quant_state holds {stored.size} bytes, over the limit of {1 << 16}")
    state = validated(_State, parse_json(stored.whole().tobytes(), stored.name), stored.name)
    if state.shape != module.shape:
        raise module.error(f"its shape is {list(state.shape)}, but the config implies {list(module.shape)}")
    count = math.prod(module.shape)
    pairs = module.part("weight", tuple(NUMPY_TYPES))  # quant_storage may be any dtype; only the bytes count
    if pairs.size != (count + 1) // 2:
        raise module.error(f"its weight holds {pairs.size} bytes, where {count} codes need {(count + 1) // 2}")
    blocks = -(-count // state.blocksize)
    nested = None
    if state.nested_blocksize or module.has("weight.nested_absmax"):
        if state.nested_blocksize is None or state.nested_offset is None:
            raise module.error("its quant_state lacks nested_blocksize or nested_offset")
        scales = module.part("weight.nested_absmax", FLOATS, (-(-blocks // state.nested_blocksize),))
        table = module.part("weight.nested_quant_map", FLOATS, (256,))
        nested = _Nested(table, scales.reshaped(scales.count, 1), state.nested_blocksize, state.nested_offset)
    return _FourBits(
        origin=pairs.name,
        shape=module.shape,
        stored_as=f"BNB_{kind.upper()}",
        why_decoded=f"no GGUF type has the values of bitsandbytes' {kind.upper()}",
        pairs=pairs.as_bytes(),
        table=module.part("weight.quant_map", FLOATS, (16,)),
        scales=module.part("weight.absmax", "U8" if nested else FLOATS, (blocks,)).reshaped(blocks, 1),
        block=state.blocksize,
        nested=nested,
    )


@dataclass(frozen=True)
class _Nested:
    """Double quantization: the scales are codes too."""

    table: RawTensor
    scales: RawTensor
    block: int
    offset: float

    def decode(self, codes: RawTensor, start: int, stop: int) -> Floats:
        outer = np.arange(start, stop) // self.block
        scales = self.scales.float_rows(int(outer[0]), int(outer[-1]) + 1)[outer - outer[0]]
        values: Floats = self.table.floats()[codes.rows(start, stop)] * scales + np.float32(self.offset)
        return values


@dataclass(frozen=True, kw_only=True, eq=False)
class _FourBits(Source):
    """The weight is one flat run of codes, so a block may span rows."""

    pairs: RawTensor
    table: RawTensor
    scales: RawTensor
    block: int
    nested: _Nested | None

    def floats(self, start: int, stop: int) -> Floats:
        length, size = self.row_length, self.block // 2
        first, last = start * length // self.block, -(-stop * length // self.block)
        pairs = self.pairs.rows(first * size, min(last * size, self.pairs.size)).reshape(-1)
        if spare := -len(pairs) % size:
            pairs = np.pad(pairs, (0, spare))
        scales = self.nested.decode(self.scales, first, last) if self.nested else self.scales.float_rows(first, last)
        values: Floats = kernels("rescale").from_nibbles(pairs.reshape(-1, size), self.table.floats(), scales.ravel())
        return values.reshape(-1)[start * length - first * self.block :][: (stop - start) * length].reshape(-1, length)
