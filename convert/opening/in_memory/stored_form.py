"""Give a model's parameters the names and the forms that `save_pretrained` would, without copying them.

transformers undoes the renaming and fusing that it did as it loaded them. It is run here on tensors that have no
values, and its steps are recorded, to be taken for one weight when that is read. Most are only views.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.core_model_loading import revert_weight_conversion

from gguf_tools.common.errors import Error

from ...checkpoint.raw import RawTensor
from .modules import SAVE_IT
from .tensors import LazyTensor, RecentTensors


def stored_form(model: Any, state: Mapping[str, LazyTensor]) -> list[RawTensor]:
    """The tensors of a model's checkpoint, from its `state`. Raises `Error` if transformers cannot give them so."""
    pairs = getattr(model, "all_tied_weights_keys", {})  # a checkpoint's own code may not list them
    tied = {name for name, other in pairs.items() if _are_one(state.get(name), state.get(other))}
    left_out = tied | set(model._keys_to_ignore_on_save or ())
    with torch.inference_mode(False):
        blanks = {name: torch.empty(it.like.shape, dtype=it.like.dtype, device="meta") for name, it in state.items()}
        recorder = _Recorder({blanks[name]: tensor for name, tensor in state.items()})
        saved = {name: blank for name, blank in blanks.items() if name not in left_out}
        try:
            with recorder:
                stored = revert_weight_conversion(_Unwrapped(model, blanks), saved)
            if any(blank._version for blank in recorder.recorded):
                raise NotImplementedError("it changes a tensor in place")
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise Error(f"The weights cannot be put into their saved form ({cause:.200}). {SAVE_IT}") from error
    as_they_are, recent = set(state.values()), RecentTensors()
    tensors = {name: recorder.recorded[blank] for name, blank in stored.items()}
    return [(it if it in as_they_are else recent.keeping(it)).raw(name) for name, it in tensors.items()]


def _are_one(first: LazyTensor | None, second: LazyTensor | None) -> bool:
    return first is not None and second is not None and first.like is second.like


def _gathers_quantized_parts(conversion: Any) -> bool:
    """transformers cannot reverse that, and need not: a layer of bitsandbytes gives its state in those parts."""
    return any(type(step).__module__.endswith(".bitsandbytes") for step in getattr(conversion, "operations", ()))


class _Unwrapped:
    """The model, with its parameters under the names that they have without PEFT's layers."""

    def __init__(self, model: Any, parameters: Mapping[str, torch.Tensor]) -> None:
        self._model, self.get_parameter = model, parameters.__getitem__
        if (conversions := getattr(model, "_weight_conversions", None)) is not None:
            self._weight_conversions = [it for it in conversions if not _gathers_quantized_parts(it)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _Recorder(TorchFunctionMode):
    def __init__(self, recorded: dict[torch.Tensor, LazyTensor]) -> None:
        super().__init__()
        self.recorded = recorded  # what each blank tensor stands for

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        made = [(index, it) for index, it in enumerate(tree_leaves(result)) if isinstance(it, torch.Tensor)]
        if made:
            inputs = tree_map_only(torch.Tensor, self._lazy, (arguments, keywords or {}))
            for index, blank in made:
                self.recorded.setdefault(blank, LazyTensor(blank, partial(_replayed, function, inputs, index)))
        return result

    def _lazy(self, tensor: torch.Tensor) -> LazyTensor:
        return self.recorded.get(tensor) or LazyTensor.of(tensor)


def _replayed(function: Callable[..., Any], inputs: Any, index: int) -> torch.Tensor:
    """One result of a recorded step. Nothing is made contiguous but for a step that needs it."""
    arguments, keywords = tree_map_only(LazyTensor, lambda it: it.values(), inputs)
    if function is torch.Tensor.view:
        arguments = (arguments[0].contiguous(), *arguments[1:])
    result = arguments[0] if function is torch.Tensor.contiguous else function(*arguments, **keywords)
    tensor: torch.Tensor = tree_leaves(result)[index]
    return tensor
