"""Forward hooks that sum the Hessian of each matmul, or only its diagonal."""

import weakref
from collections import Counter
from collections.abc import Collection, Container

import torch

from ..running.hooks import ForwardHook
from ..running.matmuls import add_gram

Key = tuple[str, int]  # a parameter's name, and an expert
_PANEL = 256  # a Hessian is summed in strips of so many columns, which leave out most of its upper triangle
_ROWS_AT_ONCE = 512


class SquaredInputs(ForwardHook):
    """The sum of squares of each input column, which is the Hessian's diagonal, and the number of tokens."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.sums: dict[Key, torch.Tensor] = {}
        self.counts: Counter[Key] = Counter()
        self._dtype = dtype

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        """Add these inputs to the sums."""
        rows = inputs.detach().reshape(-1, inputs.shape[-1])
        self.sums[name, expert] = rows.square().sum(0).to(self._dtype) + self.sums.get((name, expert), 0)
        self.counts[name, expert] += len(rows)
        return inputs


class Hessian:
    """The sum of x xᵀ over a matmul's inputs x: up to a factor, the Hessian of its squared output error.

    Rows wait until they are many, so that an expert with few tokens takes little memory.
    """

    def __init__(self, width: int) -> None:
        self.width, self.count = width, 0
        self.sinks: list[torch.Tensor] = []  # for attention, the input of each chunk's first token
        self._waiting: list[torch.Tensor] = []
        self._panels: dict[int, torch.Tensor] = {}  # by the first column; each begins at the diagonal

    def add(self, rows: torch.Tensor) -> None:
        """Add the inputs of some tokens, a row for each."""
        self.count += len(rows)
        if sum(map(len, self._waiting)) + len(rows) < _ROWS_AT_ONCE:
            self._waiting.append(rows.clone())
        else:
            self._multiply(rows)

    def matrix(self) -> torch.Tensor:
        """The whole symmetric matrix, as a copy that the caller may change."""
        if self._waiting:
            self._multiply(self._waiting.pop())
        matrix = self._panels[0].new_empty(self.width, self.width)
        for start, panel in self._panels.items():
            matrix[start:, start : start + _PANEL] = panel
            matrix[start : start + _PANEL, start + _PANEL :] = panel[_PANEL:].T
        return matrix

    def _multiply(self, rows: torch.Tensor) -> None:
        """Add these rows, and those that wait."""
        if self._waiting:
            rows, self._waiting = torch.cat([*self._waiting, rows]), []
        if not self._panels:
            starts = range(0, self.width, _PANEL)
            self._panels = {at: rows.new_zeros(self.width - at, min(_PANEL, self.width - at)) for at in starts}
        add_gram(rows, self._panels)


class Hessians(ForwardHook):
    """A Hessian for each wanted parameter. Those that take the very same input, as Q, K and V do, share one."""

    def __init__(self, wanted: set[str], with_sinks: Container[str] = ()) -> None:
        self.found: dict[Key, Hessian] = {}
        self._wanted, self._with_sinks = wanted, with_sinks
        self._latest: tuple[weakref.ref[torch.Tensor], Hessian] | None = None

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        """Add these inputs, if the parameter is wanted, and the matmul before has not just added them."""
        if name not in self._wanted or not inputs.numel():
            return inputs
        if self._latest and self._latest[0]() is inputs:
            self.found[name, expert] = self._latest[1]
        else:
            hessian = self.found.setdefault((name, expert), Hessian(inputs.shape[-1]))
            rows = inputs.reshape(-1, hessian.width)
            hessian.add(rows)
            if name in self._with_sinks:
                hessian.sinks += (inputs[:, 0] if inputs.ndim == 3 else rows[:1]).clone()
            self._latest = weakref.ref(inputs), hessian
        return inputs

    def drop(self, names: Collection[str], expert: int) -> None:
        """Free what was gathered for one expert."""
        for name in names:
            self.found.pop((name, expert), None)

    def clear(self) -> None:
        """Free all that was gathered."""
        self.found, self._latest = {}, None
