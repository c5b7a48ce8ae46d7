"""mT5."""

from ..mapping.blocks.t5 import MultilingualT5, add_t5
from ..mapping.builder import Model
from ..mapping.family import family


class MT5(MultilingualT5):
    """The keys and defaults of transformers' `MT5Config`."""

    @property
    def scales_outputs(self) -> bool:
        """It never does, even with a tied head."""
        return False


@family(MT5, "mt5", "MT5ForConditionalGeneration", "MT5EncoderModel")
def mt5(model: Model, config: MT5) -> None:
    """Map an mT5, or its encoder alone."""
    add_t5(model, config)
