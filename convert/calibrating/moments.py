"""What is gathered about the inputs of each matmul."""

from collections import Counter

import torch

from ..running.watching import Watcher

Key = tuple[str, int]  # a parameter's name, and an expert
_PANELS = 4


class Squares(Watcher):
    """The sum of squares of each input column, and the number of tokens."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.sums: dict[Key, torch.Tensor] = {}
        self.counts: Counter[Key] = Counter()
        self._dtype = dtype

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.detach().reshape(-1, inputs.shape[-1])
        self.sums[name, expert] = rows.square().sum(0).to(self._dtype) + self.sums.get((name, expert), 0)
        self.counts[name, expert] += len(rows)
        return inputs


class Gram:
    """The sum of x xᵀ. Rows wait until they are many, so that an expert with few tokens takes little memory."""

    def __init__(self) -> None:
        self.count = 0
        self._waiting: list[torch.Tensor] = []
        self._upper: torch.Tensor | None = None

    def add(self, rows: torch.Tensor) -> None:
        self.count += len(rows)
        self._waiting.append(rows.clone())
        if sum(map(len, self._waiting)) >= rows.shape[1] // 2:
            self._upper, self._waiting = self._summed(self._upper), []

    def matrix(self) -> torch.Tensor:
        upper = self._summed(None if self._upper is None else self._upper.clone()).triu_()
        return upper.add_(upper.triu(1).T)

    def _summed(self, upper: torch.Tensor | None) -> torch.Tensor:
        if not self._waiting:
            assert upper is not None
            return upper
        rows = torch.cat(self._waiting)
        size = rows.shape[1]
        upper = rows.new_zeros(size, size) if upper is None else upper
        for start in range(0, size, step := -(-size // _PANELS)):  # the lower triangle is the same
            upper[start : start + step, start:].addmm_(rows[:, start : start + step].T, rows[:, start:])
        return upper


class Grams(Watcher):
    """A Gram for each wanted parameter. Those that take the very same input, as Q, K and V do, share one."""

    def __init__(self, wanted: set[str]) -> None:
        self.found: dict[Key, Gram] = {}
        self._wanted = wanted
        self._last: tuple[torch.Tensor, Gram] | None = None

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        if name in self._wanted and inputs.numel():
            if self._last and self._last[0] is inputs:
                self.found[name, expert] = self._last[1]
            else:
                self._last = inputs, self.found.setdefault((name, expert), Gram())
                self._last[1].add(inputs.reshape(-1, inputs.shape[-1]))
        return inputs

    def clear(self) -> None:
        self.found, self._last = {}, None
