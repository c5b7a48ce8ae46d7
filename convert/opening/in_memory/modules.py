"""Find the model inside a trainer's wrappers, and the parameters that it computes with now. Nothing is changed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from transformers.integrations.accelerate import load_offloaded_parameter

from gguf_tools.common.errors import Error

from .tensors import LazyTensor, RecentTensors

SAVE_IT = "Save it with save_pretrained(), and convert that folder."
_SHARDED = (
    "The model is sharded by FSDP, DeepSpeed or tensor parallelism, so this process has only a part of {}. Save it on "
    "all ranks, as with trainer.save_model(), and convert that folder."
)
# torch.compile's, activation checkpointing's, and PEFT's around trainable tokens.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "token_adapter")


@dataclass(frozen=True)
class Part:
    """A module of the model."""

    name: str  # as it is with no wrapper anywhere
    path: str  # as it is now
    module: Any
    is_wrapper: bool  # its own parameters are no part of the model
    is_replaced: bool  # it is in one of PEFT's modules_to_save

    @property
    def is_adapted(self) -> bool:
        """Whether it is a layer of PEFT's, around one of the model's."""
        return _is_tuner_layer(self.module)


class HeldModel:
    """A model of transformers, with any of PEFT's layers in it. Raises `Error` for anything else."""

    def __init__(self, given: Any) -> None:
        if not isinstance(given, torch.nn.Module):
            raise Error(f"{given!r:.80} is no torch module. Give a model that is loaded, a folder or a Hub id.")
        if any("_fsdp_wrapped_module" in each._modules for each in given.modules()):
            raise Error(_SHARDED.format("its weights"))
        self.adapter_configs: dict[str, Any] = dict(getattr(given, "peft_config", None) or {})
        self.model: Any = given
        while not isinstance(self.model, transformers.PreTrainedModel):
            self.model = _unwrapped(self.model, given)
            self.adapter_configs |= getattr(self.model, "peft_config", None) or {}
        self.class_name = type(self.model).__name__.removeprefix("FSDP")
        self.parts = list(_parts(self.model, "", "", is_replaced=False))
        self._offloaded = RecentTensors()

    def state(self, parts: list[Part]) -> dict[str, LazyTensor]:
        """What `state_dict` would give for these modules, were there no wrappers. Raises as `tensor` does."""
        state = {}
        for part in parts:
            own: dict[str, Any] = {}
            if not part.is_wrapper:
                _require_usual_packing(part)
                part.module._save_to_state_dict(own, "", keep_vars=True)
            for name, value in own.items():
                if isinstance(value, torch.Tensor):
                    state[_joined(part.name, name)] = self.tensor(value, _joined(part.path, name))
        return state

    def tensor(self, tensor: torch.Tensor, path: str) -> LazyTensor:
        """The parameter at `path`. Raises `Error` unless this process has all its values, or can load them."""
        if hasattr(tensor, "placements") or tensor.numel() != getattr(tensor, "ds_numel", tensor.numel()):
            raise Error(_SHARDED.format(path))
        if hasattr(tensor, "__tensor_flatten__"):
            raise Error(f"{path} is a {type(tensor).__name__}, which is not read from memory. {SAVE_IT}")
        if not tensor.is_meta:
            return LazyTensor.of(tensor)
        parents = [path.rsplit(".", depth)[0] for depth in range(1, path.count(".") + 1)]
        hooks = (getattr(self.model.get_submodule(parent), "_hf_hook", None) for parent in (*parents, ""))
        if getattr(next(filter(None, hooks), None), "weights_map", None) is None:
            raise Error(f"{path} is on the meta device, where it has no values. Load the model's weights first.")
        return self._offloaded.keeping(LazyTensor(tensor, partial(_loaded, self.model, path, tensor.dtype)))


def _require_usual_packing(part: Part) -> None:
    """To save such a layer, bitsandbytes would change it, and round its scales again."""
    state = getattr(part.module._parameters.get("weight"), "quant_state", None)
    if getattr(state, "packing_format_for_cpu", False):
        raise Error(
            f"bitsandbytes has repacked {part.name} for inference on this CPU. Convert the model before it is run in "
            "eval mode, or give the folder of its adapter or its checkpoint."
        )


def _loaded(model: Any, path: str, dtype: torch.dtype) -> torch.Tensor:
    """A parameter that accelerate has offloaded, to the CPU or to disk."""
    tensor: torch.Tensor = load_offloaded_parameter(model, path)
    return tensor.detach().to(dtype)


def _unwrapped(wrapper: Any, given: Any) -> Any:
    """The one module in a wrapper. Only PEFT's may have others, which belong to its adapters."""
    children = dict(wrapper.named_children())
    if type(wrapper).__module__.startswith("peft."):
        children = {name: it for name, it in children.items() if name in ("base_model", "model")}
    if len(children) != 1 or next(wrapper.parameters(recurse=False), None) is not None:
        raise Error(
            f"This {type(given).__name__} is no model of transformers or PEFT, nor a mere wrapper of one. Give the "
            "model that it holds, or save it and convert that folder."
        )
    return next(iter(children.values()))


def _parts(module: Any, name: str, path: str, *, is_replaced: bool) -> Iterator[Part]:
    inner = _inner(module)
    yield Part(name, path, module, inner is not None, is_replaced)
    if inner:
        is_replaced = is_replaced or inner.startswith("modules_to_save.")
        yield from _parts(module.get_submodule(inner), name, _joined(path, inner), is_replaced=is_replaced)
        return
    for key, child in module._modules.items():  # `named_children` would skip a module that is there twice
        if child is not None:
            yield from _parts(child, _joined(name, key), _joined(path, key), is_replaced=is_replaced)


def _inner(module: Any) -> str | None:
    """The path to the module that a wrapper computes with; None for any other module."""
    if _is_tuner_layer(module):
        return "base_layer"
    if "modules_to_save" in module._modules:
        active = [] if module.disable_adapters else module.active_adapters
        is_own = active and all(name in module.modules_to_save for name in active)
        return f"modules_to_save.{active[0]}" if is_own else "original_module"
    return next((name for name in _WRAPPED if name in module._modules), None)


def _is_tuner_layer(module: Any) -> bool:
    return "base_layer" in module._modules and hasattr(type(module), "adapter_layer_names")


def _joined(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name
