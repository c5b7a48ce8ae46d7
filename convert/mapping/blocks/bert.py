"""The config and the layers of BERT, for the encoders that are built like it."""

import numpy as np
from gguf import Keys
from pydantic import Field

from gguf_tools.container.values import natural
from gguf_tools.tensors.operations import take

from ...checkpoint.fields import Flag, Layers, Positive, Size
from ..builder import Model, Role
from ..config import Decoder
from . import attention, feed_forward, hyperparameters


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


def add_bert(model: Model, config: Bert, first_position: int) -> None:
    """Map an encoder with no head. `first_position` is the row of the position table that the first token takes."""
    hidden, rows = config.hidden_size, config.max_position_embeddings
    hyperparameters.set_architecture(model, "bert", config, hyperparameters.GELU, rms=False)
    attention.require_full_heads(model, config)
    model.require(config.position_embedding_type in (None, "absolute"), "relative positions")
    model.require(not config.is_decoder and first_position < rows, "a decoder, or no positions")
    model.require(not config.is_causal, "is_causal")
    model.set({"attention.causal": False, "context_length": rows - first_position})
    model.keys[Keys.Tokenizer.TOKEN_TYPE_COUNT] = natural(config.type_vocab_size)

    inputs = model.root.at("embeddings")
    inputs.linear("token_embd", "word_embeddings", config.vocab_size, hidden, role=Role.EMBEDDING)
    inputs.linear("token_types", "token_type_embeddings", config.type_vocab_size, hidden, role=Role.FLOAT)
    positions = inputs.read("position_embeddings.weight", rows, hidden)
    inputs.put("position_embd.weight", take(positions, -2, np.arange(first_position, rows)))
    inputs.norm("token_embd_norm", "LayerNorm", hidden, bias=True)
    model.root.leave_out(r"(pooler|cls|lm_head)\.|embeddings\.token_type_ids")  # for pretraining only
    for layer in model.layers(config.num_hidden_layers, "encoder.layer"):
        layer.linear("attn_q", "attention.self.query", hidden, hidden, bias=True)
        layer.linear("attn_k", "attention.self.key", hidden, hidden, bias=True)
        layer.linear("attn_v", "attention.self.value", hidden, hidden, bias=True)
        layer.linear("attn_output", "attention.output.dense", hidden, hidden, bias=True)
        layer.norm("attn_output_norm", "attention.output.LayerNorm", hidden, bias=True)
        feed_forward.add_ungated(
            layer, "intermediate.dense", "output.dense", hidden, config.intermediate_size, bias=True
        )
        layer.norm("layer_output_norm", "output.LayerNorm", hidden, bias=True)
