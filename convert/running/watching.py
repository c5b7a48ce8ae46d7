"""See the input and the output of each weight's matmul, an expert's too, however the model's code calls it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# For each function, the place of the input among its arguments. The weight comes next.
_INPUT_AT = {"linear": 0, "matmul": 0, "__matmul__": 0, "bmm": 0, "addmm": 1}


class Watcher:
    """Hooks around each weight's matmul, which do nothing until a subclass overrides them.

    `name` is that of transformers' parameter, and `expert` is 0 for a single matrix.
    """

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        """Called with a matmul's inputs. Returns the inputs to multiply, which may be changed ones."""
        return inputs

    def after(self, name: str, expert: int, outputs: torch.Tensor) -> None:
        """Called with a matmul's outputs."""

    def looked_up(self, name: str, rows: torch.Tensor) -> None:
        """Called with the rows of an embedding that a batch uses."""


class Watching(TorchFunctionMode):
    """A torch function mode that hands each matmul of a tracked weight to the current `Watcher`."""

    def __init__(self) -> None:
        super().__init__()
        self.watcher: Watcher | None = None
        self._weights: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}

    def track(self, name: str, tensor: torch.Tensor) -> None:
        """Know this tensor as the weight `name`, in place of any earlier one.

        The tensor must not be a view, so that views of it lead back to it.
        """
        self._names.pop(id(self._weights.get(name)), None)
        self._weights[name] = tensor
        self._names[id(tensor)] = name

    @contextlib.contextmanager
    def by(self, watcher: Watcher | None) -> Iterator[None]:
        """Let `watcher` see the matmuls within this context. With None, torch runs undisturbed."""
        self.watcher = watcher
        try:
            with self if watcher else contextlib.nullcontext():
                yield
        finally:
            self.watcher = None

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        input_at = _INPUT_AT.get(getattr(function, "__name__", ""))
        if self.watcher is None or input_at is None or len(arguments) <= input_at + 1:
            return function(*arguments, **options)
        inputs, weight = arguments[input_at], arguments[input_at + 1]
        if function.__name__ in ("matmul", "__matmul__") and self._name_of(inputs) and weight.ndim > 1:
            # Mamba's time steps have the weight on the left. The transposed product has it where we look.
            return self.__torch_function__(torch.matmul, _types, (weight.mT, inputs.mT)).mT
        name = self._name_of(weight)
        if name is None:
            return function(*arguments, **options)
        if weight.ndim == 3:  # all experts in one batched matmul
            experts = enumerate(zip(inputs, weight, strict=True))
            return torch.stack([self._routed(name, expert, rows, matrix) for expert, (rows, matrix) in experts])

        expert = weight.storage_offset() // weight.numel()  # an expert's matrix is a view into the stack of them all
        inputs = self.watcher.before(name, expert, inputs)
        outputs = function(*arguments[:input_at], inputs, *arguments[input_at + 1 :], **options)
        self.watcher.after(name, expert, outputs)
        return outputs

    def _name_of(self, weight: torch.Tensor) -> str | None:
        whole = weight if weight._base is None else weight._base
        return self._names.get(id(whole))

    def _routed(self, name: str, expert: int, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Llama 4 gives each expert every token, with zeros for those that go elsewhere. Only the rest are watched."""
        assert self.watcher
        (used,) = inputs.any(dim=1).nonzero(as_tuple=True)
        outputs = self.watcher.before(name, expert, inputs[used]) @ weight
        self.watcher.after(name, expert, outputs)
        return outputs.new_zeros(len(inputs), weight.shape[1]).index_copy(0, used, outputs)
