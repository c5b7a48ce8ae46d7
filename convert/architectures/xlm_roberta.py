"""XLM-RoBERTa, as an embedding model."""

from ..checkpoint.fields import Count
from ..mapping.blocks.bert import Bert, add_bert
from ..mapping.builder import Model
from ..mapping.family import family


class XlmRoberta(Bert):
    """The keys and defaults of transformers' `XLMRobertaConfig`."""

    pad_token_id: Count = 1


@family(XlmRoberta, "xlm-roberta", "XLMRobertaModel", "XLMRobertaForMaskedLM")
def xlm_roberta(model: Model, config: XlmRoberta) -> None:
    """Map a BERT whose positions begin after the padding token's id."""
    add_bert(model, config, first_position=config.pad_token_id + 1)
