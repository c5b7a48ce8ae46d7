"""Bring weights to the device, and keep them there if the whole model fits."""

import os
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

import torch

from .devices import Device
from .parameters import Parameter

_SHARE_OF_A_DEVICE = 1 / 2  # of its free memory; the rest is for activations and Hessians
_SHARE_OF_THE_HOST = 1 / 3  # of all its memory


class ResidentWeights:
    """The weights as float32, or as they are stored if only that fits. Any thread may ask for one.

    On the CPU it keeps none until `keep_on_host`, since a pass or two do not pay for the memory.
    """

    def __init__(self, parameters: Iterable[Parameter], device: Device) -> None:
        self._parameters, self._device = list(parameters), device
        self._kept: dict[Hashable, torch.Tensor] = {}
        self._fit_into((device.free_bytes() or 0) * _SHARE_OF_A_DEVICE)

    def get(self, key: Hashable, read: Callable[[], torch.Tensor]) -> torch.Tensor:
        """What `read` gives, as float32 on the device. It is called only if that is not there yet."""
        found = self._kept.get(key)
        if found is None:
            found = self._device.upload(read())
            if self._keeps_stored:
                found = self._kept[key] = found.float() if self._keeps_floats else found
        return found.float()

    def keep_on_host(self, keeps: bool) -> None:
        """Begin or cease to keep a model that runs on the CPU."""
        if self._device.is_host:
            self._kept = {}
            self._fit_into(_host_bytes() * _SHARE_OF_THE_HOST if keeps else 0)

    def _fit_into(self, budget: float) -> None:
        self._keeps_stored = sum(it.size * it.dtype.itemsize for it in self._parameters) <= budget
        self._keeps_floats = sum(it.size * torch.float32.itemsize for it in self._parameters) <= budget


def _host_bytes() -> int:
    """The machine's memory, or a container's limit; 0 on Windows, which has neither call."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no such file, or a limit of "max"
        return total
