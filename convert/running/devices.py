"""All that differs between devices. What a device can do is found by trying it."""

import contextlib
import importlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from gguf_tools.common.errors import Error
from gguf_tools.common.extras import lacking

_PREFERRED = ("cuda", "xpu", "mps")


@dataclass(frozen=True)
class Device:
    """Where the layers run: torch's device, and its name as reports show it."""

    place: torch.device
    label: str

    @property
    def _backend(self) -> Any:
        return None if self.place.type == "cpu" else getattr(torch, self.place.type, None)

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

    def upload(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Copy tensors to the device. They are all there when this returns."""
        if self._stream is None:
            return {name: tensor.to(self.place) for name, tensor in tensors.items()}
        with self._backend.stream(self._stream):
            moved = {name: tensor.pin_memory().to(self.place, non_blocking=True) for name, tensor in tensors.items()}
        self._stream.synchronize()
        return moved

    def finish(self) -> None:
        """Wait for queued work, so that memory which another stream allocated can be freed."""
        if self._stream is not None:
            self._backend.synchronize(self.place)

    @cached_property
    def _factorizes(self) -> bool:
        return _works(lambda: torch.linalg.cholesky(torch.eye(2, device=self.place)))

    def cholesky(self, matrix: torch.Tensor) -> torch.Tensor:
        """The lower Cholesky factor, on this device. The CPU computes it if the device cannot."""
        factor: torch.Tensor = torch.linalg.cholesky(matrix if self._factorizes else matrix.cpu())
        return factor.to(self.place)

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
    match = re.fullmatch(r"(auto|cpu|cuda|mps|xpu|directml)(?::(\d{1,2}))?", name.lower())
    if not match:
        raise Error(f"There is no device '{name}'. Choose auto, cpu, cuda[:N], mps, xpu or directml.")
    kind, index = match[1], int(match[2] or 0)
    if kind == "auto":
        kind = next((each for each in _PREFERRED if getattr(torch, each).is_available()), "cpu")
    if kind == "cpu":
        return Device(torch.device("cpu"), "cpu")
    if kind == "directml" and lacking("torch_directml"):
        raise Error("The device directml is not available: install torch-directml, or use --device cpu.")
    backend = importlib.import_module("torch_directml") if kind == "directml" else getattr(torch, kind)
    count = backend.device_count() if backend.is_available() else 0
    if index >= count:
        raise Error(
            f"The device {name} is not available: PyTorch {torch.__version__} sees {count} of that kind. Check the "
            "driver and that PyTorch was built for it, or use --device cpu."
        )
    place = backend.device(index) if kind == "directml" else torch.device(kind, index)
    if not _works(lambda: (torch.ones(2, 2, device=place) @ torch.ones(2, 2, device=place)).cpu()):
        raise Error(f"The device {name} is there, but cannot multiply matrices. Check the driver, or use --device cpu.")
    is_rocm = kind == "cuda" and torch.version.hip
    return Device(place, f"{kind}:{index} (ROCm)" if is_rocm else f"{kind}:{index}")
