"""Put one layer's weights into transformers' model, and take them out again."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from gguf_tools.common.errors import Error

from .devices import Device
from .experts import Experts
from .hook_mode import HookMode
from .parameters import Parameter
from .residency import ResidentWeights


class LayerLoader:
    """Holds the weights of one of the named `layers`, but for its routed experts, which `experts` holds one by one.

    Raises `Error` if two layers do not fit on the device.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Iterable[str],
        parameters: Mapping[str, Parameter],
        device: Device,
        mode: HookMode,
    ) -> None:
        self.weights = ResidentWeights(parameters.values(), device)
        self.experts = Experts(model, parameters, self.weights, mode)
        self._model, self._parameters, self._device, self._mode = model, parameters, device, mode
        self._prefixes = tuple(f"{name}." for name in layers)
        self.names_by_layer = [[name for name in parameters if name.startswith(each)] for each in self._prefixes]
        self._loaded: int | None = None
        self._require_room()

    def is_in_a_layer(self, parameter: str) -> bool:
        """Whether the parameter belongs to one of the layers, and not to what comes before or after them."""
        return parameter.startswith(self._prefixes)

    def read(self, layer: int) -> dict[str, torch.Tensor]:
        """A layer's weights, on the device; none for the layer after the last. Another thread may call it."""
        return self._read(self._loaded_with(layer))

    def load(self, layer: int, tensors: dict[str, torch.Tensor] | None = None) -> None:
        """Load a layer in place of the last one. `tensors` are what `read` gave, if it was read ahead."""
        if self._loaded != layer:
            self.release()
            self._set(self.read(layer) if tensors is None else tensors)
            self._loaded = layer

    def load_for_good(self, names: list[str]) -> None:
        """Load parameters that are outside the layers."""
        self._set(self._read(names))

    def release(self) -> None:
        """Free the layer that is loaded."""
        if self._loaded is not None:
            self.experts.release()
            self._set({name: torch.empty(0, device="meta") for name in self._loaded_with(self._loaded)})
            self._loaded = None

    def _loaded_with(self, layer: int) -> list[str]:
        names = self.names_by_layer[layer] if layer < len(self.names_by_layer) else []
        return [name for name in names if name not in self.experts.stacks]

    def _read(self, names: list[str]) -> dict[str, torch.Tensor]:
        return {name: self.weights.get(name, self._parameters[name].read) for name in names}

    def _set(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            path, _, attribute = name.rpartition(".")
            set_tensor(self._model.get_submodule(path), attribute, tensor)
            self._mode.track(name, tensor)

    def _require_room(self) -> None:
        sizes = {name: parameter.size for name, parameter in self._parameters.items()}
        sizes |= {name: stack.size // stack.shape[0] for name, stack in self.experts.stacks.items()}
        needed = 2 * max(sum(sizes[name] for name in names) for names in self.names_by_layer) * torch.float32.itemsize
        free = self._device.free_bytes()
        if free is not None and free < needed:
            raise Error(f"Two layers need {needed} bytes, and {self._device.label} has {free} free. Use --device cpu.")


def set_tensor(module: nn.Module, attribute: str, tensor: torch.Tensor) -> None:
    """Set a parameter or buffer to a plain tensor, which `setattr` would refuse for a parameter."""
    holder: dict[str, Any] = module._parameters if attribute in module._parameters else module._buffers
    holder[attribute] = tensor
