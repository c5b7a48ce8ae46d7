"""See the input and the output of each weight's matmul, an expert's too, however the model's code calls it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# For each function, the place of the input among its arguments. The weight comes next.
_INPUT_AT = {"linear": 0, "matmul": 0, "__matmul__": 0, "bmm": 0, "addmm": 1}


class Watcher:
    """`name` is that of transformers' parameter, and `expert` is 0 for a single matrix."""

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        """Returns the inputs to go on with."""
        return inputs

    def after(self, name: str, expert: int, outputs: torch.Tensor) -> None:
        pass

    def looked_up(self, name: str, rows: torch.Tensor) -> None:
        """The rows of an embedding that a batch uses."""


class Watching(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.watcher: Watcher | None = None
        self._weights: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}

    def track(self, name: str, tensor: torch.Tensor) -> None:
        """The tensor must not be a view, so that views of it lead back to it."""
        self._names.pop(id(self._weights.get(name)), None)
        self._weights[name], self._names[id(tensor)] = tensor, name

    @contextlib.contextmanager
    def by(self, watcher: Watcher | None) -> Iterator[None]:
        self.watcher = watcher
        try:
            with self if watcher else contextlib.nullcontext():
                yield
        finally:
            self.watcher = None

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        at = _INPUT_AT.get(getattr(function, "__name__", ""))
        weight = arguments[at + 1] if at is not None and len(arguments) > at + 1 else None
        name = None if weight is None else self._names.get(id(weight if weight._base is None else weight._base))
        if at is None or weight is None or name is None or self.watcher is None:
            return function(*arguments, **options or {})
        if weight.ndim == 3:  # Llama 4 gives each expert every token, with zeros for those that go elsewhere
            return torch.stack(
                [
                    self._routed(name, expert, *pair)
                    for expert, pair in enumerate(zip(arguments[0], weight, strict=True))
                ]
            )
        expert = weight.storage_offset() // weight.numel()
        inputs = self.watcher.before(name, expert, arguments[at])
        outputs = function(*arguments[:at], inputs, *arguments[at + 1 :], **options or {})
        self.watcher.after(name, expert, outputs)
        return outputs

    def _routed(self, name: str, expert: int, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        assert self.watcher
        (used,) = inputs.any(dim=1).nonzero(as_tuple=True)
        outputs = self.watcher.before(name, expert, inputs[used]) @ weight
        self.watcher.after(name, expert, outputs)
        return outputs.new_zeros(len(inputs), weight.shape[1]).index_copy(0, used, outputs)
