"""Call a forward hook for each weight's matmul, an expert's too, however the model's code spells it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .hooks import ForwardHook
from .latent import EXPANSION, LatentAttentionTracer
from .matmuls import times_weight

# For each function, the place of the input among its arguments. The weight comes next.
_INPUT_AT = {"linear": 0, "matmul": 0, "__matmul__": 0, "bmm": 0, "addmm": 1}


@dataclass(frozen=True)
class _Tracked:
    name: str
    tensor: torch.Tensor
    expert: int
    read_again: Callable[[], torch.Tensor] | None


class HookMode(TorchFunctionMode):
    """A torch function mode that hands each matmul of a tracked weight to the current `ForwardHook`."""

    def __init__(self) -> None:
        super().__init__()
        self.hook: ForwardHook | None = None
        self.is_exact = True
        self._ids: dict[str, int] = {}
        self._tracked: dict[int, _Tracked] = {}
        self._attention: LatentAttentionTracer | None = None

    def track(
        self, name: str, tensor: torch.Tensor, expert: int = 0, read_again: Callable[[], torch.Tensor] | None = None
    ) -> None:
        """Know this tensor as the weight `name`, or as one expert of it, in place of any earlier one.

        The tensor must not be a view, so that views of it lead back to it. Given `read_again`, autograd does not keep
        it for the backward pass.
        """
        self.forget(name)
        self._ids[name] = id(tensor)
        self._tracked[id(tensor)] = _Tracked(name, tensor, expert, read_again)

    def forget(self, name: str) -> None:
        """Let go of a weight."""
        self._tracked.pop(self._ids.pop(name, 0), None)

    @contextlib.contextmanager
    def applying(self, hook: ForwardHook | None) -> Iterator[None]:
        """Let `hook` see the matmuls within this context. With None, torch runs undisturbed."""
        self.hook = hook
        try:
            with self if hook else contextlib.nullcontext():
                yield
        finally:
            self.hook = self._attention = None

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        input_at = _INPUT_AT.get(getattr(function, "__name__", ""))
        if self.hook is None or input_at is None or len(arguments) <= input_at + 1:
            return self._without_weight(function, arguments, options)
        inputs, weight = arguments[input_at], arguments[input_at + 1]
        if function.__name__ in ("matmul", "__matmul__") and self._known_as(inputs) and weight.ndim > 1:
            # Mamba's time steps have the weight on the left. The transposed product has it where we look.
            return self.__torch_function__(torch.matmul, _types, (weight.mT, inputs.mT)).mT
        known = self._known_as(weight)
        if known is None:
            return self._without_weight(function, arguments, options)
        if weight.ndim == 3:  # a few shared experts, in one batched matmul
            experts = enumerate(zip(inputs, weight, strict=True))
            return torch.stack([self._one_of(known.name, expert, rows, matrix) for expert, (rows, matrix) in experts])

        expert = known.expert + weight.storage_offset() // weight.numel()  # it may be a view into a whole stack
        inputs = self.hook.before(known.name, expert, inputs)
        with self._not_saving(known):
            if self.is_exact or options or weight.ndim != 2:
                outputs = function(*arguments[:input_at], inputs, weight, *arguments[input_at + 2 :], **options)
            else:
                outputs = times_weight(inputs, weight.T if function.__name__ == "linear" else weight)
                for bias in (*arguments[:input_at], *arguments[input_at + 2 :]):
                    outputs = outputs if bias is None else outputs + bias
        outputs = self.hook.after(known.name, expert, outputs)
        if known.name.endswith(EXPANSION):
            self._attention = LatentAttentionTracer(
                known.name, inputs.reshape(len(inputs), 1, -1, inputs.shape[-1]), outputs
            )
        return outputs

    def _without_weight(self, function: Callable[..., Any], arguments: Any, options: Any) -> Any:
        attention = self._attention
        if attention is None or self.hook is None:
            return function(*arguments, **options)
        result = attention.call(self.hook, function, arguments, options)
        if attention.is_finished:
            self._attention = None
        return result

    def _known_as(self, weight: torch.Tensor) -> _Tracked | None:
        return self._tracked.get(id(weight if weight._base is None else weight._base))

    def _one_of(self, name: str, expert: int, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        assert self.hook
        inputs = self.hook.before(name, expert, inputs)
        return self.hook.after(name, expert, inputs @ weight)

    @staticmethod
    def _not_saving(known: _Tracked) -> contextlib.AbstractContextManager[Any]:
        """Have autograd keep a way to read the weight, since it would else hold all the experts of a layer."""
        read_again, address = known.read_again, known.tensor.data_ptr()
        if read_again is None or not torch.is_grad_enabled():
            return contextlib.nullcontext()

        def pack(saved: torch.Tensor) -> Any:
            return (saved.shape, saved.stride()) if saved.data_ptr() == address else saved

        def unpack(packed: Any) -> torch.Tensor:
            return packed if isinstance(packed, torch.Tensor) else read_again().as_strided(*packed)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
