"""BERT and XLM-RoBERTa, as embedding models."""

import numpy as np
from pydantic import Field

from gguf_tools.container.values import natural
from gguf_tools.tensors.operations import take

from ..checkpoint.fields import Count, Flag, Layers, Positive, Size
from ..mapping.blocks import decoder
from ..mapping.builder import Model, Role
from ..mapping.config import Decoder
from ..mapping.family import family


class Bert(Decoder):
    vocab_size: Size = 30522
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 12
    max_position_embeddings: Size = 512
    hidden_act: str = "gelu"
    rms_norm_eps: Positive = Field(1e-12, validation_alias="layer_norm_eps")
    tie_word_embeddings: Flag = True
    type_vocab_size: Size = 2
    position_embedding_type: str | None = None
    is_decoder: Flag = False


class XlmRoberta(Bert):
    pad_token_id: Count = 1


@family(Bert, "bert", "BertModel", "BertForMaskedLM", "BertForPreTraining")
def bert(model: Model, config: Bert) -> None:
    _encoder(model, config, first_position=0)


@family(XlmRoberta, "xlm-roberta", "XLMRobertaModel", "XLMRobertaForMaskedLM")
def xlm_roberta(model: Model, config: XlmRoberta) -> None:
    _encoder(model, config, first_position=config.pad_token_id + 1)


def _encoder(model: Model, config: Bert, first_position: int) -> None:
    hidden, rows = config.hidden_size, config.max_position_embeddings
    decoder.begin(model, "bert", config, decoder.GELU, rms=False)
    decoder.require_full_heads(model, config)
    model.require(config.position_embedding_type in (None, "absolute"), "relative positions")
    model.require(not config.is_decoder and first_position < rows, "a decoder, or no positions")
    model.set({"attention.causal": False, "context_length": rows - first_position})
    model.keys["tokenizer.ggml.token_type_count"] = natural(config.type_vocab_size)

    inputs = model.root.at("embeddings")
    inputs.linear("token_embd", "word_embeddings", config.vocab_size, hidden, role=Role.EMBEDDING)
    inputs.linear("token_types", "token_type_embeddings", config.type_vocab_size, hidden, role=Role.FLOAT)
    positions = inputs.read("position_embeddings.weight", rows, hidden)
    inputs.put("position_embd.weight", take(positions, -2, np.arange(first_position, rows)))
    inputs.norm("token_embd_norm", "LayerNorm", hidden, bias=True)
    model.root.leave_out(r"(pooler|cls|lm_head)\.|embeddings\.token_type_ids")  # for pretraining only
    for layer in model.layers(config.num_hidden_layers, "encoder.layer"):
        for module in ("query", "key", "value"):
            layer.linear(f"attn_{module[0]}", f"attention.self.{module}", hidden, hidden, bias=True)
        layer.linear("attn_output", "attention.output.dense", hidden, hidden, bias=True)
        layer.norm("attn_output_norm", "attention.output.LayerNorm", hidden, bias=True)
        decoder.plain_mlp(layer, "intermediate.dense", "output.dense", hidden, config.intermediate_size, bias=True)
        layer.norm("layer_output_norm", "output.LayerNorm", hidden, bias=True)
