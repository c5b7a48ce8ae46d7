"""Cut a picture into patches, for the probes of towers whose processor needs torchvision."""

from typing import Any

from gguf_tools.common.arrays import Bytes

from .processor import Normalization


def patches_of(picture: Bytes, pixels: Normalization, size: int) -> Any:
    """A tensor of rows x columns x values, normalized. A patch's values run by channel, then by y, then by x."""
    import torch

    mean, deviation = pixels.for_unit_range()
    normalized = torch.from_numpy((picture / 255 - mean) / deviation).float()
    return normalized.unfold(0, size, size).unfold(1, size, size).flatten(2)
