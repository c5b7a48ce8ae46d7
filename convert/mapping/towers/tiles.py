"""What towers share that cut a picture into square tiles, and then merge neighbouring patches."""

import math
from typing import Any

from gguf_tools.common.arrays import Bytes
from gguf_tools.storage.documents import Document

from ...checkpoint.fields import Size
from .builder import Projector
from .probes import Inputs
from .processor import Normalization

GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
RESIZE_ALGORITHMS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by PIL's number for the filter


class _TileSize(Document):
    height: Size
    width: Size


class TileProcessor(Normalization):
    """An image processor whose `size` is that of a tile."""

    size: _TileSize

    def require_size(self, model: Projector, side: int) -> None:
        """Refuse tiles of another size than the tower's, which is the one that libmtmd cuts."""
        width, height = self.size.width, self.size.height
        model.require(width == height == side, f"tiles of {width} x {height} pixels in a tower for {side}")

    def one_tile(self, picture: Bytes) -> Inputs:
        """What the processor makes of a picture that is exactly one tile."""
        return {"pixel_values": normalized(self, picture).permute(2, 0, 1)[None]}


def normalized(pixels: Normalization, picture: Bytes) -> Any:
    """A picture as a tensor of height x width x 3, rescaled and normalized as transformers does it."""
    import torch

    values = torch.tensor(picture, dtype=torch.float32)
    if pixels.do_rescale:
        values = values * pixels.rescale_factor
    if pixels.do_normalize:
        values = (values - torch.tensor(pixels.image_mean)) / torch.tensor(pixels.image_std)
    return values


def shuffle_factor(model: Projector, ratio: float, patches_per_side: int) -> int:
    """How many patches along a side a pixel shuffle merges, given the `ratio` by which it shrinks that side."""
    factor = round(1 / ratio)
    is_whole = math.isclose(factor * ratio, 1) and patches_per_side % factor == 0
    model.require(is_whole, f"a pixel shuffle by {ratio:g} of {patches_per_side} patches")
    return factor
