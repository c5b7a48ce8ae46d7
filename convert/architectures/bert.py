"""BERT, as an embedding model or a cross-encoder."""

from gguf_tools.common.diagnostics import major_difference

from ..mapping.blocks.bert import Bert, add_bert
from ..mapping.blocks.classifier import add_classifier
from ..mapping.builder import Model
from ..mapping.family import family


@family(Bert, "bert", "BertModel", "BertForMaskedLM", "BertForPreTraining", "BertForSequenceClassification")
def bert(model: Model, config: Bert) -> None:
    """Map the encoder and any classifier, and leave out the heads that pretraining used."""
    add_bert(model, config, first_position=0)
    if not model.is_classifier:
        return
    add_classifier(model, config.hidden_size, "pooler.dense", "classifier")
    if config.type_vocab_size > 1:
        model.warnings.append(
            major_difference(
                "token-types",
                "type_vocab_size",
                "llama.cpp gives every token the first token type, while BERT marks the second text of a pair with "
                "another. So pairs get other scores and another order: ms-marco-MiniLM-L6-v2's move by up to 12 "
                "logits. Single texts are not affected, nor are rerankers that are built on RoBERTa, DistilBERT or "
                "ModernBERT.",
            )
        )
