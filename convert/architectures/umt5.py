"""UMT5."""

from ..mapping.blocks.t5 import MultilingualT5, add_t5
from ..mapping.builder import Model
from ..mapping.family import family


class UMT5(MultilingualT5):
    """The keys and defaults of transformers' `UMT5Config`."""

    assumed_values = {"scalable_attention": True}


@family(UMT5, "umt5", "UMT5ForConditionalGeneration", "UMT5Model", "UMT5EncoderModel")
def umt5(model: Model, config: UMT5) -> None:
    """Map a T5 in which each layer has its own position biases, or its encoder alone."""
    add_t5(model, config, biases_every_layer=True)
