"""The only way into the encoders and decoders. Sizes are checked here, because the kernels do not check them."""

import importlib
import math
import threading
from collections.abc import Iterable
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.arrays import Bf16, Bytes, Floats
from ..common.buffers import reused
from ..container import types
from ..container.types import GgmlType
from . import types_in
from .encoder import TILE_VALUES, BlockEncoder, Encoder

_LANES = 16
_DECODED_IN_A_ROW = 8192
_IMPORTING = threading.RLock()
# The lowest bit pattern that is not a finite number.
_INFINITY_BITS = {
    types.F64: 0x7FF0 << 48,
    types.F32: 0x7F80 << 16,
    types.BF16: 0x7F80,
    types.F16: 0x7C00,
    types.F8_E4M3: 0x7F,
}
_E8M0_NAN = 0xFF
_E8M0_MAY_OVERFLOW = 0xFD  # from this MXFP4 scale up, the largest codes are beyond float32


@cache
def load_module(name: str) -> ModuleType:
    """Import a module from a worker. Circular imports can fail when two threads enter them at once."""
    with _IMPORTING:
        return importlib.import_module(name)


def kernels(name: str) -> ModuleType:
    """The module of this name in `kernels`. The first call loads LLVM."""
    return load_module(f"{__package__}.kernels.{name}")


def encoder_of(kind: GgmlType) -> Encoder:
    """The encoder of one of the `encodable()` types, imported on first use."""
    encoder: Encoder = load_module(f"{__package__}.encoders.{kind.name.lower()}").ENCODER
    return encoder


def encode(
    kind: GgmlType, values: Floats | Bf16, importance: Floats | None = None, targets: Floats | None = None
) -> Bytes:
    """Encode rows. Raises OverflowError if a value is not finite, or too large for the type.

    `importance` weighs the error of each column. The scales always come from `values`, and the codes from `targets`.
    Values may be given as the words of BF16, which gives the same bytes as their floats, and saves a pass over them.
    """
    rows, length = values.shape
    if length % kind.block:
        raise ValueError(f"{kind.name} blocks do not divide rows of {length}")
    if targets is not None and targets.shape != values.shape:
        raise ValueError(f"the targets have the shape {targets.shape}, and the values {values.shape}")

    encoder = encoder_of(kind)
    if values.dtype == np.uint16 and not isinstance(encoder, BlockEncoder):
        values = decode(types.BF16, values.view(np.uint8))
    flat = _whole_tiles(values)
    out: Bytes = reused(kind.bytes_for(flat.size), np.uint8)
    if isinstance(encoder, BlockEncoder):
        flat_targets = flat if targets is None else _whole_tiles(targets)
        weights = None if importance is None else _weight_tiles(importance, values.shape, encoder.sub_block)
        fits = encoder.encode(flat, flat_targets, weights, out)
    else:
        fits = all_finite(flat) and encoder.encode(flat, out)
    if not fits:
        raise OverflowError(kind.name)
    return out[: kind.bytes_for(values.size)].reshape(rows, kind.bytes_for(length))


def load_encoders(uses: Iterable[tuple[GgmlType, bool, bool]], processes: int) -> None:
    """Compile side by side what `encode` would one by one. A use is a type, and whether it gets BF16 and importance."""
    calls = []
    for kind, is_bf16, is_weighted in uses:
        values, weights = np.empty(0, np.uint16 if is_bf16 else np.float32), np.empty(0, np.float32)
        arguments = values, values, weights if is_weighted else None, np.empty(0, np.uint8)
        calls.append((encoder_of(kind).encode, arguments))
    kernels("jit").load_ahead(calls, processes)


def _whole_tiles(values: NDArray[Any]) -> NDArray[Any]:
    """Flatten, and pad with zeros."""
    flat = np.require(values, np.uint16 if values.dtype == np.uint16 else np.float32, ["C", "A"]).reshape(-1)
    padding = -flat.size % TILE_VALUES
    return np.pad(flat, (0, padding)) if padding else flat


def _weight_tiles(importance: Floats, shape: tuple[int, ...], sub_block: int) -> Floats:
    """Weights laid out as tiles are. Those that all rows share are given only until they repeat."""
    rows, length = shape
    if importance.size == length:
        rows = min(rows, TILE_VALUES // math.gcd(TILE_VALUES, length))
    flat = _whole_tiles(np.broadcast_to(importance, (rows, length)))
    return flat.reshape(-1, _LANES, sub_block).swapaxes(1, 2).flatten()


def decode(kind: GgmlType, blocks: Bytes) -> Floats:
    """The values of rows of blocks, which may share the memory of `blocks`. Raises ValueError for partial blocks."""
    rows, size = blocks.shape
    if size % kind.size:
        raise ValueError(f"{size} bytes are not whole {kind.name} blocks")
    blocks = np.require(blocks, np.uint8, ["C", "A"])
    if kind in types_in("decoders"):
        values = load_module(f"{__package__}.decoders.{kind.name.lower()}").decode(blocks.reshape(-1))
    else:
        gguf = load_module("gguf")
        # It works on 16 rows at a time, which is slow if they are short.
        in_a_row = max(math.gcd(blocks.size // kind.size, _DECODED_IN_A_ROW // kind.block) * kind.size, size)
        values = gguf.dequantize(blocks.reshape(-1, in_a_row), gguf.GGMLQuantizationType(kind.id))
    return np.asarray(values, np.float32).reshape(rows, size // kind.size * kind.block)


@cache
def can_decode(kind: GgmlType) -> bool:
    """Whether `decode` takes this type. It takes no integer type."""
    if kind in types_in("decoders"):
        return True
    try:
        decode(kind, np.zeros((1, kind.size), np.uint8))
    except (NotImplementedError, ValueError):
        return False
    return True


def is_finite(kind: GgmlType, blocks: Bytes) -> bool:
    """Whether the blocks are free of NaN and infinity. It reads only the fields that can hold one."""
    flat = np.ascontiguousarray(blocks).reshape(-1)
    if not flat.size:
        return True
    if kind in _INFINITY_BITS:
        return _below(flat.view(f"u{kind.size}"), _INFINITY_BITS[kind])
    table = flat.reshape(-1, kind.size)
    if kind == types.NVFP4:
        return bool(kernels("repack").has_finite_scales(table.view(np.uint32).reshape(-1)))
    if kind == types.MXFP4:
        largest_scale = int(table[:, 0].max())
        if largest_scale == _E8M0_NAN:
            return False
        return largest_scale < _E8M0_MAY_OVERFLOW or _decodes_finite(kind, table)
    if kind == types.Q8_K:
        return _below(table.view(np.uint32)[:, 0], _INFINITY_BITS[types.F32])
    if kind == types.IQ1_M:  # its f16 scale is scattered over four fields
        return _decodes_finite(kind, table)
    f16_scales = (table.view(np.uint16)[:, offset // 2] for offset in kind.f16_fields)
    return all(_below(scales, _INFINITY_BITS[types.F16]) for scales in f16_scales)


def all_finite(values: Floats) -> bool:
    """Whether the values are free of NaN and infinity."""
    return is_finite(types.F32, np.ascontiguousarray(values).view(np.uint8))


def _below(bits: np.ndarray, limit: int) -> bool:
    """Whether every float, given as its bits, has a magnitude whose bits are below `limit`."""
    # Two maxima need no temporary array: the signed one sees the positive values, and the unsigned one the negative.
    sign_bit = 1 << (8 * bits.itemsize - 1)
    largest_positive = int(bits.view(f"i{bits.itemsize}").max())
    largest_negative = int(bits.max())
    return largest_positive < limit and largest_negative < (sign_bit | limit)


def _decodes_finite(kind: GgmlType, table: Bytes) -> bool:
    with np.errstate(all="ignore"):
        return all_finite(decode(kind, table))
