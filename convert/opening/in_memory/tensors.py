"""Read a torch tensor as a checkpoint's is read: a few rows at a time, from wherever it lies."""

import operator
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from gguf_tools.common.arrays import Bytes
from gguf_tools.common.errors import Error

from ...checkpoint.pickles import TORCH_TYPES
from ...checkpoint.raw import RawTensor

_KEPT = 4  # enough for the projections that one fused tensor is made of


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor whose values are fetched or computed only when they are read."""

    like: torch.Tensor  # it has the shape and the dtype
    values: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "LazyTensor":
        """A tensor that is at hand."""
        return cls(tensor, tensor.detach)

    def raw(self, name: str) -> RawTensor:
        """The tensor as if a file held it. Raises `Error` if no file could."""
        dtype = str(self.like.dtype).removeprefix("torch.")
        if dtype not in TORCH_TYPES or self.like.layout != torch.strided:
            raise Error(f"{name} has the unsupported dtype or layout {dtype}. Make the model dense, and bfloat16.")
        return RawTensor(name, TORCH_TYPES[dtype], tuple(self.like.shape), _TensorBytes(name, self), 0)


class RecentTensors:
    """Keeps the last few tensors that took a copy to make, since many jobs read each."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._call: Callable[[Callable[[], torch.Tensor]], torch.Tensor] = lru_cache(_KEPT)(operator.call)

    def keeping(self, tensor: LazyTensor) -> LazyTensor:
        """The same tensor, made only if it is not among the last few."""

        def values() -> torch.Tensor:
            with self._lock:  # or each thread would make its own copy
                return self._call(tensor.values)

        return LazyTensor(tensor.like, values)


@dataclass(frozen=True, eq=False)
class _TensorBytes:
    """The bytes that a tensor would have if it were contiguous. Each read is a copy, which the reader may change."""

    name: str
    tensor: LazyTensor

    def read(self, offset: int, size: int) -> Bytes:
        """`size` bytes from `offset` on."""
        if not size:
            return np.empty(0, np.uint8)
        width = self.tensor.like.element_size()
        elements = _elements(self.tensor.values(), offset // width, -(-(offset + size) // width))
        return _copied(elements)[offset % width :][:size]

    def read_strided(self, offset: int, size: int, stride: int, count: int, column: int = 0) -> Bytes:
        """`count` pieces of `size` bytes that begin `stride` bytes apart, one to a row. They are whole elements."""
        if not size * count:
            return np.empty((count, size), np.uint8)
        width = self.tensor.like.element_size()
        span = _elements(self.tensor.values(), offset // width, (offset + (count - 1) * stride + size) // width)
        return _copied(span.unfold(0, size // width, stride // width)).reshape(count, size)


def _elements(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """A range of the flattened tensor. Of one that is not contiguous, only the slices around it are copied."""
    if tensor.is_contiguous() or tensor.ndim == 1:
        return tensor.reshape(-1)[start:stop]
    step = tensor.numel() // len(tensor)
    first, last = start // step, -(-stop // step)
    around = tensor[first] if last - first == 1 else tensor[first:last].contiguous()
    return _elements(around, start - first * step, stop - first * step)


def _copied(tensor: torch.Tensor) -> Bytes:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return copy.reshape(-1).view(torch.uint8).numpy()
