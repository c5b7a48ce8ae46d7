"""T5 and Flan-T5."""

from ..mapping.blocks.t5 import T5, add_t5
from ..mapping.builder import Model
from ..mapping.family import family


@family(T5, "t5", "T5ForConditionalGeneration", "T5WithLMHeadModel", "T5EncoderModel")
def t5(model: Model, config: T5) -> None:
    """Map a T5, or its encoder alone."""
    add_t5(model, config)
