"""RoBERTa, as an embedding model or a cross-encoder."""

from ..checkpoint.fields import Size
from ..mapping.blocks.bert import Roberta, add_roberta
from ..mapping.builder import Model
from ..mapping.family import family


class EnglishRoberta(Roberta):
    """The keys and defaults of transformers' `RobertaConfig`."""

    vocab_size: Size = 50265


@family(EnglishRoberta, "roberta", "RobertaModel", "RobertaForMaskedLM", "RobertaForSequenceClassification")
def roberta(model: Model, config: EnglishRoberta) -> None:
    """Map the encoder and any classifier."""
    add_roberta(model, config)
