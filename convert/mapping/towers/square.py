"""Processors that make every picture one square of the tower's size."""

from gguf_tools.storage.documents import Document

from ...checkpoint.fields import Size
from .builder import Projector
from .processor import Normalization


class _Sides(Document):
    height: Size | None = None
    width: Size | None = None
    shortest_edge: Size | None = None


class SquarePictures(Normalization):
    """The settings of CLIP's and SigLIP's processors. Old files give a size as one number."""

    size: Size | _Sides
    crop_size: Size | _Sides | None = None
    do_center_crop: bool | None = True

    def require_side(self, model: Projector, side: int) -> None:
        """Refuse a processor that resizes or crops to anything but `side` pixels."""
        stated = _lengths(self.size)
        if self.crop_size and self.do_center_crop:
            stated |= _lengths(self.crop_size)
        model.require(stated == {side}, f"pictures of {sorted(stated)} pixels in a tower for {side}")


def _lengths(size: int | _Sides) -> set[int]:
    if isinstance(size, int):
        return {size}
    return {length for length in (size.height, size.width, size.shortest_edge) if length}
