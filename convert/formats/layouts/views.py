"""Show a producer's parts to the shared layouts under the names, and in the order, that those expect."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gguf_tools.tensors.sources import Source

from ...checkpoint.raw import RawTensor
from ..module import StoredModule
from .nvfp4 import nvfp4

_TILE_ROWS, _TILE_COLUMNS = 128, 4


def with_parts(module: StoredModule, **parts: RawTensor) -> StoredModule:
    """A linear layer of the module's name and shape that has only these parts."""
    tensors = {f"{module.key}.{part}": tensor for part, tensor in parts.items()}
    return StoredModule(module.name, module.key, module.shape, tensors, is_parameter=False)


def nvfp4_with_optional_scales(
    module: StoredModule, scale: tuple[float, ...] | None, input_scale: tuple[float, ...] | None, *, a4: bool
) -> Source:
    """NVFP4 of a producer that may store no global scale, and may scale 4-bit activations at run time.

    With no global scale, the codes can be kept even where llama.cpp applies none, as in an embedding.
    """
    source = nvfp4(module, "weight", scale or (1.0,) * math.prod(module.shape[:-2]), input_scale, a4=a4)
    if source.packing is None:
        return source
    kept_scale = source.packing.scale if scale or input_scale else None
    return replace(source, packing=replace(source.packing, scale=kept_scale, a4=a4))


def unswizzled(module: StoredModule, scales: RawTensor, group: int) -> RawTensor:
    """Scales that are stored in cuBLAS's tiles, as one for each `group` of a row. Raises `Error` for a wrong shape.

    The layout is in https://docs.nvidia.com/cuda/cublas/#d-block-scaling-factors-layout.
    """
    shape = (*module.shape[:-1], module.inputs // group)
    down, across = -(-module.outputs // _TILE_ROWS), -(-shape[-1] // _TILE_COLUMNS)
    tiled = (*module.shape[:-2], 32 * down, 16 * across)
    if scales.shape != tiled:
        raise module.error(f"its swizzled scales are {scales.description}, where groups of {group} need {list(tiled)}")
    bands = scales.reshaped(scales.count // (across * _TILE_ROWS * _TILE_COLUMNS), across * _TILE_ROWS * _TILE_COLUMNS)
    return _Unswizzled(scales.name, scales.dtype, shape, scales.storage, scales.offset, bands=bands)


@dataclass(frozen=True, kw_only=True)
class _Unswizzled(RawTensor):
    bands: RawTensor  # each row holds the tiles of 128 rows of scales; every matrix begins a new band

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        """The rows, gathered from the bands that hold them."""
        height = self.shape[-2]
        matrix, row = np.divmod(np.arange(start, stop), height)
        band = matrix * -(-height // _TILE_ROWS) + row // _TILE_ROWS
        first, count = int(band[0]), int(band[-1] - band[0]) + 1
        # Row 32 * i + j of a tile is stored at [j, i].
        tiles = self.bands.rows(first, first + count).reshape(count, -1, 32, 4, _TILE_COLUMNS)
        gathered = tiles[band - first, :, row % 32, row % _TILE_ROWS // 32]
        return np.ascontiguousarray(gathered.reshape(stop - start, -1)[:, : self.shape[-1]])
