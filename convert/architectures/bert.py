"""BERT, as an embedding model."""

from ..mapping.blocks.bert import Bert, add_bert
from ..mapping.builder import Model
from ..mapping.family import family


@family(Bert, "bert", "BertModel", "BertForMaskedLM", "BertForPreTraining")
def bert(model: Model, config: Bert) -> None:
    """Map the encoder, and leave out the heads that pretraining used."""
    add_bert(model, config, first_position=0)
