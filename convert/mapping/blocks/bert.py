"""The config and the layers of BERT, for the encoders that are built like it."""

import numpy as np
from gguf import Keys
from pydantic import Field

from gguf_tools.container.values import natural
from gguf_tools.tensors.operations import take

from ...checkpoint.fields import Count, Flag, Layers, Positive, Size
from ..builder import Model, Role
from ..config import Decoder
from . import attention, feed_forward, hyperparameters
from .classifier import add_classifier


class Bert(Decoder):
    """The keys and defaults of transformers' `BertConfig`."""

    harmless_keys = {
        "directionality",
        "pooler_fc_size",
        "pooler_num_attention_heads",
        "pooler_num_fc_layers",
        "pooler_size_per_head",
        "pooler_type",
    }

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

    @property
    def kv_heads(self) -> int:
        """Every head has its own keys and values."""
        return self.num_attention_heads


class Roberta(Bert):
    """The keys and defaults of transformers' `XLMRobertaConfig` and `CamembertConfig`."""

    pad_token_id: Count = 1


def begin_bert(
    model: Model, architecture: str, config: Bert, activations: tuple[str, ...] = hyperparameters.GELU
) -> None:
    """Write an encoder's keys, and map its token embedding."""
    hyperparameters.set_architecture(model, architecture, config, activations, rms=False)
    attention.require_full_heads(model, config)
    model.require(config.position_embedding_type in (None, "absolute"), "relative positions")
    model.require(not config.is_decoder, "a decoder")
    model.require(not config.is_causal, "is_causal")
    model.set({"attention.causal": False})
    model.keys[Keys.Tokenizer.TOKEN_TYPE_COUNT] = natural(config.type_vocab_size)
    shape = (config.vocab_size, config.hidden_size)
    model.root.linear("token_embd", "embeddings.word_embeddings", *shape, role=Role.EMBEDDING)


def add_token_types(model: Model, config: Bert) -> None:
    """Map the table of token types, of which llama.cpp uses only the first."""
    shape = (config.type_vocab_size, config.hidden_size)
    model.root.linear("token_types", "embeddings.token_type_embeddings", *shape, role=Role.FLOAT)
    model.root.leave_out(r"embeddings\.token_type_ids")


def add_positions(model: Model, config: Bert, first_position: int) -> None:
    """Map the table of positions, from the row that the first token takes."""
    rows = config.max_position_embeddings
    model.require(first_position < rows, "no positions")
    model.set({"context_length": rows - first_position})
    positions = model.root.read("embeddings.position_embeddings.weight", rows, config.hidden_size)
    model.root.put("position_embd.weight", take(positions, -2, np.arange(first_position, rows)))


def add_roberta(model: Model, config: Roberta) -> None:
    """Map a BERT whose positions begin after the padding token's id, and any classifier."""
    add_bert(model, config, first_position=config.pad_token_id + 1)
    if model.is_classifier:
        add_classifier(model, config.hidden_size, "classifier.dense", "classifier.out_proj", doubles_separator=True)


def add_bert(model: Model, config: Bert, first_position: int) -> None:
    """Map an encoder with no head. `first_position` is the row of the position table that the first token takes."""
    hidden = config.hidden_size
    begin_bert(model, "bert", config)
    add_token_types(model, config)
    add_positions(model, config, first_position)
    model.root.norm("token_embd_norm", "embeddings.LayerNorm", hidden, bias=True)
    model.root.leave_out(r"(pooler|cls|lm_head)\.")  # for pretraining, unless a classifier takes the pooler
    for layer in model.layers(config.num_hidden_layers, "encoder.layer"):
        layer.linear("attn_q", "attention.self.query", hidden, hidden, bias=True)
        layer.linear("attn_k", "attention.self.key", hidden, hidden, bias=True)
        layer.linear("attn_v", "attention.self.value", hidden, hidden, bias=True)
        layer.linear("attn_output", "attention.output.dense", hidden, hidden, bias=True)
        layer.feeds("attn_v", ["attn_output"], range(hidden))
        layer.norm("attn_output_norm", "attention.output.LayerNorm", hidden, bias=True)
        feed_forward.add_ungated(
            layer, "intermediate.dense", "output.dense", hidden, config.intermediate_size, bias=True
        )
        layer.norm("layer_output_norm", "output.LayerNorm", hidden, bias=True)
