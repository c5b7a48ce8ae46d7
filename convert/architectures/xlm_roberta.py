"""XLM-RoBERTa, as an embedding model or a cross-encoder."""

from ..mapping.blocks.bert import Roberta, add_roberta
from ..mapping.builder import Model
from ..mapping.family import family


@family(Roberta, "xlm-roberta", "XLMRobertaModel", "XLMRobertaForMaskedLM", "XLMRobertaForSequenceClassification")
def xlm_roberta(model: Model, config: Roberta) -> None:
    """Map a RoBERTa with another tokenizer."""
    add_roberta(model, config)
