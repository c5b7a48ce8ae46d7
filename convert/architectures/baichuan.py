"""Baichuan and Baichuan 2: a Llama with Q, K and V in one matrix. The 13B has ALiBi in place of RoPE."""

import numpy as np
from pydantic import AliasChoices, Field

from gguf_tools.common.arrays import Floats
from gguf_tools.tensors.elementwise import apply
from gguf_tools.tensors.names import OUTPUT

from ..checkpoint.fields import Length, Size
from ..mapping.blocks import attention, decoder, feed_forward, fused_attention, norms
from ..mapping.builder import Model, Role
from ..mapping.config import Decoder
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers

_BAICHUAN2_VOCAB = 125696
# No key tells RoPE from ALiBi, and llama.cpp goes by the depth. At each, this width is that of the other model.
_WIDTH_OF_THE_OTHER = {32: 5120, 40: 4096}


class Baichuan(Decoder):
    """The keys of the published configs."""

    in_transformers = InTransformers(exists=False)

    vocab_size: Size = 64000
    intermediate_size: Size = 11008
    max_position_embeddings: Length = Field(
        4096, validation_alias=AliasChoices("max_position_embeddings", "model_max_length")
    )
    z_loss_weight: float | None = None

    @property
    def has_norm_head(self) -> bool:
        """Whether it is a Baichuan 2. That has the first one's class, but its own vocabulary and a z-loss."""
        return self.vocab_size >= _BAICHUAN2_VOCAB or self.z_loss_weight is not None


@family(Baichuan, "baichuan", "BaichuanForCausalLM", "BaiChuanForCausalLM")
def baichuan(model: Model, config: Baichuan) -> None:
    """Map a Baichuan. The second one scales each row of its head to length 1, which llama.cpp does not."""
    depth, hidden = config.num_hidden_layers, config.hidden_size
    decoder.begin(model, "baichuan", config, can_tie=False, refuses_bias=True)
    attention.require_full_heads(model, config)
    model.require(config.kv_size == hidden, "grouped queries")
    is_7b_or_13b = _WIDTH_OF_THE_OTHER.get(depth, hidden) != hidden
    model.require(is_7b_or_13b, f"{depth} layers of width {hidden}, unlike the 7B with RoPE and the 13B with ALiBi")
    if config.has_norm_head and model.root.has("lm_head."):
        model.root.put(OUTPUT, apply(model.tensors[OUTPUT].source, _unit_rows), Role.MATMUL)
    for layer in model.layers(depth):
        norms.add_pre_norms(layer, hidden)
        fused_attention.add_split(layer.at("self_attn"), config, "W_pack", "o_proj")
        feed_forward.add_gated(layer.at("mlp"), hidden, config.intermediate_size)


def _unit_rows(rows: Floats) -> Floats:
    lengths = np.linalg.norm(rows, axis=-1, keepdims=True)
    return np.asarray(rows / np.maximum(lengths, 1e-12), np.float32)
