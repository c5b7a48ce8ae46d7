"""The only way into the encoders and decoders. Sizes are checked here, because the kernels do not check them."""

import importlib
import threading
from functools import cache
from types import ModuleType

import numpy as np

from ..common.arrays import Bytes, Floats
from ..container import types
from ..container.types import GgmlType
from . import types_in

_IMPORTING = threading.RLock()
# The bits of 2^40. Below it, the sums of squares in a search for scales stay finite.
_SEARCH_LIMIT = (127 + 40) << 23
_TILE = 512  # the most values that an encoder takes in one step


@cache
def load_module(name: str) -> ModuleType:
    """Import a module from a worker. numba's circular imports can fail when two threads enter them at once."""
    with _IMPORTING:
        return importlib.import_module(name)


def kernels(name: str) -> ModuleType:
    return load_module(f"{__package__}.kernels.{name}")


def encoder_of(kind: GgmlType) -> ModuleType:
    return load_module(f"{__package__}.encoders.{kind.name.lower()}")


def encode(kind: GgmlType, values: Floats, importance: Floats | None = None, targets: Floats | None = None) -> Bytes:
    """Encode rows. Raises OverflowError if a value is not finite, or too large for the type.

    `importance` weighs the error of each column. The scales always come from `values`, and the codes from `targets`.
    """
    rows, length = values.shape
    if length % kind.block or (targets is not None and targets.shape != values.shape):
        raise ValueError(f"{kind.name} blocks do not divide rows of {length}, or the targets have another shape")
    flat = _whole_tiles(values)
    if flat.size and not _below(flat.view(np.uint32), _SEARCH_LIMIT if kind.block > 1 else _INFINITY_BITS[types.F32]):
        raise OverflowError(kind.name)
    out = np.empty(kind.bytes_for(flat.size), np.uint8)
    if kind.block == 1:
        fits = encoder_of(kind).encode(flat, out)
    else:
        weights = None if importance is None else _whole_tiles(np.broadcast_to(importance, values.shape))
        fits = encoder_of(kind).encode(flat, flat if targets is None else _whole_tiles(targets), weights, out)
    if not fits:
        raise OverflowError(kind.name)
    return out[: kind.bytes_for(values.size)].reshape(rows, kind.bytes_for(length))


def _whole_tiles(values: Floats) -> Floats:
    flat = np.require(values, np.float32, ["C", "A", "W"]).reshape(-1)
    return np.pad(flat, (0, -flat.size % _TILE)) if flat.size % _TILE else flat


def decode(kind: GgmlType, blocks: Bytes) -> Floats:
    rows, size = blocks.shape
    if size % kind.size:
        raise ValueError(f"{size} bytes are not whole {kind.name} blocks")
    blocks = np.require(blocks, np.uint8, ["C", "A", "W"])
    if kind in types_in("decoders"):
        values = load_module(f"{__package__}.decoders.{kind.name.lower()}").decode(blocks.reshape(-1))
    else:
        gguf = load_module("gguf")
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.id))
    return np.asarray(values, np.float32).reshape(rows, size // kind.size * kind.block)


@cache
def can_decode(kind: GgmlType) -> bool:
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
        return _below(table.view(np.uint32)[:, 0].copy().view(np.uint8), _INFINITY_BITS[types.F8_E4M3])
    if kind == types.MXFP4:  # 0xFF is NaN, and the two scales below it can overflow
        return bool(table[:, 0].max() < 0xFD) or (bool(table[:, 0].max() < 0xFF) and _decodes_finite(kind, table))
    if kind == types.Q8_K:
        return _below(table.view(np.uint32)[:, 0], _INFINITY_BITS[types.F32])
    if kind == types.IQ1_M:  # its f16 scale is scattered over four fields
        return _decodes_finite(kind, table)
    return all(_below(table.view(np.uint16)[:, at // 2], _INFINITY_BITS[types.F16]) for at in kind.f16_fields)


def all_finite(values: Floats) -> bool:
    return is_finite(types.F32, np.ascontiguousarray(values).view(np.uint8))


# The lowest bit pattern that is not a finite number.
_INFINITY_BITS = {
    types.F64: 0x7FF0 << 48,
    types.F32: 0x7F80 << 16,
    types.BF16: 0x7F80,
    types.F16: 0x7C00,
    types.F8_E4M3: 0x7F,
}


def _below(bits: np.ndarray, limit: int) -> bool:
    """Compare magnitudes with no temporary array: the signed maximum sees positive values, the unsigned the others."""
    sign = 1 << (8 * bits.itemsize - 1)
    return int(bits.view(f"i{bits.itemsize}").max()) < limit and int(bits.max()) < sign | limit


def _decodes_finite(kind: GgmlType, table: Bytes) -> bool:
    with np.errstate(all="ignore"):
        return all_finite(decode(kind, table))
