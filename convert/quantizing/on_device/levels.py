"""The values that a type's codes stand for, before any scale."""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

import torch


@cache
def constants(values: tuple[float, ...], place: torch.device) -> torch.Tensor:
    """A vector that is copied to the device only once."""
    return torch.tensor(values, dtype=torch.float32, device=place)


@dataclass(frozen=True)
class Levels:
    """They rise."""

    values: tuple[float, ...]

    @classmethod
    def from_to(cls, lowest: int, highest: int) -> "Levels":
        """Whole numbers."""
        return cls(tuple(range(lowest, highest + 1)))

    def nearest(self, x: torch.Tensor) -> torch.Tensor:
        """The nearest level to each. It may overwrite `x`."""
        if self._are_whole_numbers:
            return x.round_().clamp_(self.values[0], self.values[-1])
        return constants(self.values, x.device)[self.places(x)]

    def places(self, x: torch.Tensor) -> torch.Tensor:
        """The number of the nearest level."""
        return torch.bucketize(x.contiguous(), constants(self._bounds, x.device))

    @cached_property
    def _are_whole_numbers(self) -> bool:
        return all(high - low == 1 for low, high in pairwise(self.values))

    @cached_property
    def _bounds(self) -> tuple[float, ...]:
        return tuple((low + high) / 2 for low, high in pairwise(self.values))
