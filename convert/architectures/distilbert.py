"""DistilBERT, as an embedding model or a cross-encoder."""

import numpy as np
from pydantic import AliasChoices, Field

from gguf_tools.tensors.sources import constant

from ..checkpoint.fields import Layers, Size
from ..mapping.blocks import classifier, feed_forward
from ..mapping.blocks.bert import Bert, add_positions, begin_bert
from ..mapping.builder import Model
from ..mapping.family import family


class DistilBert(Bert):
    """The keys and defaults of transformers' `DistilBertConfig`."""

    harmless_keys = {"sinusoidal_pos_embds", "tie_weights_"}  # sinusoidal positions are stored like any others

    hidden_size: Size = Field(768, validation_alias=AliasChoices("hidden_size", "dim"))
    intermediate_size: Size = Field(3072, validation_alias="hidden_dim")
    num_hidden_layers: Layers = Field(6, validation_alias=AliasChoices("num_hidden_layers", "n_layers"))
    num_attention_heads: Size = Field(12, validation_alias=AliasChoices("num_attention_heads", "n_heads"))
    hidden_act: str = Field("gelu", validation_alias="activation")


@family(DistilBert, "distilbert", "DistilBertModel", "DistilBertForMaskedLM", "DistilBertForSequenceClassification")
def distilbert(model: Model, config: DistilBert) -> None:
    """Map a BERT with other names and no token types, and any classifier."""
    hidden = config.hidden_size
    # transformers has this epsilon in its code.
    begin_bert(model, "bert", config.model_copy(update={"rms_norm_eps": 1e-12, "type_vocab_size": 1}))
    # Ollama crashes without this table.
    model.root.put("token_types.weight", constant("no token types", np.zeros((1, hidden))))
    add_positions(model, config, first_position=0)
    model.root.norm("token_embd_norm", "embeddings.LayerNorm", hidden, bias=True)
    model.root.leave_out("vocab_")  # for pretraining only
    for layer in model.layers(config.num_hidden_layers, "layer"):
        for letter in "qkv":
            layer.linear(f"attn_{letter}", f"attention.{letter}_lin", hidden, hidden, bias=True)
        layer.linear("attn_output", "attention.out_lin", hidden, hidden, bias=True)
        layer.feeds("attn_v", ["attn_output"], range(hidden))
        layer.norm("attn_output_norm", "sa_layer_norm", hidden, bias=True)
        feed_forward.add_ungated(layer.at("ffn"), "lin1", "lin2", hidden, config.intermediate_size, bias=True)
        layer.norm("layer_output_norm", "output_layer_norm", hidden, bias=True)
    if model.is_classifier:
        classifier.add_classifier(model, hidden, "pre_classifier", "classifier")
        classifier.use_relu(model)
