"""The processors that resize a picture to whole tokens, with an area between two limits."""

import math
from typing import Any, Self

from pydantic import model_validator

from ...checkpoint.fields import Length
from .builder import Keys
from .processor import Normalization


class PixelLimits(Normalization):
    """The limits have their own keys in older files, and are in `size` in newer ones. The older keys win."""

    min_pixels: Length
    max_pixels: Length

    @model_validator(mode="before")
    @classmethod
    def _fill_in_from_size(cls, stated: dict[str, Any]) -> dict[str, Any]:
        filled, size = {key: value for key, value in stated.items() if value is not None}, stated.get("size")
        for key, newer_key in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
            if isinstance(size, dict) and size.get(newer_key) is not None:
                filled.setdefault(key, size[newer_key])
        return stated | filled

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_pixels > self.max_pixels:
            raise ValueError(f"the least area, {self.min_pixels} pixels, is over the greatest, {self.max_pixels}")
        return self

    def limit_keys(self) -> Keys:
        """libmtmd's keys for the limits."""
        return {"image_min_pixels": self.min_pixels, "image_max_pixels": self.max_pixels}

    def unresized(self, unit: int, shortest: int = 0) -> tuple[int, int]:
        """The width and the height of a small picture that is not resized, if a token has `unit` pixels on a side.

        As far as the upper limit allows, it is not square, and has no side under `shortest`.
        """
        rows = max(math.ceil(max(shortest, self.min_pixels**0.5) / unit), 3)
        if (rows + 1) * rows * unit**2 <= self.max_pixels:
            return (rows + 1) * unit, rows * unit
        side = max(math.isqrt(self.max_pixels) // unit, 1) * unit
        return side, side
