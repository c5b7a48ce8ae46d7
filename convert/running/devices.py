"""All that differs between devices. What a device can do is found by trying it."""

import contextlib
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from gguf_tools.common.errors import Error

from .cuda_graphs import CudaGraphs

_PREFERRED = ("cuda", "xpu", "mps")
_WORKING_BYTES_ON_THE_HOST = 512 << 20


@dataclass(frozen=True)
class Device:
    """Where the layers run: torch's device, and its name as reports show it."""

    place: torch.device
    label: str

    @property
    def is_host(self) -> bool:
        """Whether it is the CPU, which runs our kernels, and gains little from large batches."""
        return self.place.type == "cpu"

    @cached_property
    def working_bytes(self) -> int:
        """The memory that one step may fill to do much at once. It is a power of two, so that it seldom varies."""
        free = self.free_bytes()
        return _WORKING_BYTES_ON_THE_HOST if free is None else 1 << (max(free // 8, 1).bit_length() - 1)

    @property
    def _backend(self) -> Any:
        return None if self.is_host else getattr(torch, self.place.type, None)

    def free_bytes(self) -> int | None:
        """The device's free memory, or None if it cannot tell."""
        with contextlib.suppress(AttributeError, RuntimeError):
            if hasattr(self._backend, "mem_get_info"):
                return int(self._backend.mem_get_info(self.place)[0])
            return int(self._backend.recommended_max_memory() - self._backend.driver_allocated_memory())
        return None

    def flush_cache(self) -> None:
        """Give back the memory that torch's allocator holds but does not use."""
        if hasattr(self._backend, "empty_cache"):
            self._backend.empty_cache()

    @cached_property
    def _stream(self) -> Any:
        """A second stream, so that a copy from pinned memory runs beside the work; None if there can be none."""
        if self._backend and _works(lambda: (torch.empty(1).pin_memory(), self._backend.Stream(self.place))):
            return self._backend.Stream(self.place)
        return None

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a tensor to the device, in its own type if the device has that. It is there when this returns."""
        if tensor.dtype == torch.bfloat16 and not self._has_bf16:
            tensor = tensor.float()
        if self._stream is None:
            return tensor.to(self.place)
        with self._backend.stream(self._stream):
            moved = tensor.pin_memory().to(self.place, non_blocking=True)
        self._stream.synchronize()
        moved.record_stream(self._backend.current_stream(self.place))  # or its memory could be reused too soon
        return moved

    @cached_property
    def _has_bf16(self) -> bool:
        return _works(lambda: torch.ones(1, dtype=torch.bfloat16, device=self.place).float())

    @cached_property
    def _factorizes(self) -> bool:
        return _works(lambda: torch.linalg.cholesky(torch.eye(2, device=self.place)))

    def cholesky(self, matrix: torch.Tensor) -> torch.Tensor:
        """The lower Cholesky factors of small matrices, on this device. The CPU computes them if it cannot."""
        factor: torch.Tensor = torch.linalg.cholesky(matrix if self._factorizes else matrix.cpu())
        return factor.to(self.place)

    @cached_property
    def _graphs(self) -> CudaGraphs | None:
        return CudaGraphs(self.place) if self.place.type == "cuda" and not torch.version.hip else None

    def in_one_launch(
        self, function: Callable[..., Sequence[torch.Tensor]], setting: Hashable, *tensors: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        """`function(setting, *tensors)`, which on an NVIDIA GPU is replayed as `CudaGraphs.call` says."""
        return self._graphs.call(function, setting, *tensors) if self._graphs else function(setting, *tensors)

    @cached_property
    def sum_dtype(self) -> torch.dtype:
        """The widest float type there is, for long sums. Layers always compute in float32."""
        has_float64 = _works(lambda: torch.ones(1, dtype=torch.float64, device=self.place) * 2)
        return torch.float64 if has_float64 else torch.float32


def _works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except (RuntimeError, TypeError, AttributeError, AssertionError):
        return False
    return True


def open_device(name: str) -> Device:
    """The device that `--device` names. Raises `Error` if it is unknown, absent or does not work."""
    if name.lower().startswith("directml"):
        raise Error(
            "DirectML cannot run the model: torch-directml needs torch 2.4, and transformers a later one. Use ROCm's "
            "torch with --device cuda, or --device cpu, or give --imatrix a matrix from llama.cpp's Vulkan build."
        )
    match = re.fullmatch(r"(auto|cpu|cuda|mps|xpu)(?::(\d{1,2}))?", name.lower())
    if not match:
        raise Error(f"There is no device '{name}'. Choose auto, cpu, cuda[:N], mps or xpu.")
    kind, index = match[1], int(match[2] or 0)
    if kind == "auto":
        kind = next((each for each in _PREFERRED if getattr(torch, each).is_available()), "cpu")
    if kind == "cpu":
        return Device(torch.device("cpu"), "cpu")
    backend = getattr(torch, kind)
    count = backend.device_count() if backend.is_available() else 0
    if index >= count:
        raise Error(
            f"The device {name} is not available: PyTorch {torch.__version__} sees {count} of that kind. Check the "
            "driver and that PyTorch was built for it, or use --device cpu."
        )
    place = torch.device(kind, index)
    if not _works(lambda: (torch.ones(2, 2, device=place) @ torch.ones(2, 2, device=place)).cpu()):
        raise Error(f"The device {name} is there, but cannot multiply matrices. Check the driver, or use --device cpu.")
    is_rocm = kind == "cuda" and torch.version.hip
    return Device(place, f"{kind}:{index} (ROCm)" if is_rocm else f"{kind}:{index}")
