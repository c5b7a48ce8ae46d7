"""InternLM2, a Llama with Q, K and V in one matrix, and InternLM3, which llama.cpp runs as a Llama."""

from ..checkpoint.fields import Flag, Layers, Length, Positive, Size
from ..mapping.blocks import attention, feed_forward, fused_attention, hyperparameters
from ..mapping.blocks.llama import Llama, add_dense_llama
from ..mapping.blocks.rope import add_rope, rope_of
from ..mapping.builder import Model, Role
from ..mapping.config import Decoder
from ..mapping.family import family
from ..mapping.feeds import ATTENTION, FEED_FORWARD
from ..mapping.in_transformers import InTransformers


class InternLM2(Decoder):
    """The keys of the published configs."""

    in_transformers = InTransformers(exists=False)

    vocab_size: Size = 103168
    intermediate_size: Size = 11008
    max_position_embeddings: Length = 2048
    bias: Flag = True


@family(InternLM2, "internlm2", "InternLM2ForCausalLM")
def internlm2(model: Model, config: InternLM2) -> None:
    """Map an InternLM2 or 2.5."""
    root, hidden, width = model.root, config.hidden_size, config.intermediate_size
    hyperparameters.set_architecture(model, "internlm2", config)
    attention.require_full_heads(model, config)
    model.require(not config.bias, "biases")
    add_rope(model, rope_of(config), config.head_size)
    root.linear("token_embd", "tok_embeddings", config.vocab_size, hidden, role=Role.EMBEDDING)
    is_tied = config.tie_word_embeddings and not root.has("output.")
    root.linear("output", "tok_embeddings" if is_tied else "output", config.vocab_size, hidden)
    root.norm("output_norm", "norm", hidden)
    for layer in model.layers(config.num_hidden_layers):
        layer.norm("attn_norm", "attention_norm", hidden, feeds=ATTENTION)
        fused_attention.add_split(layer.at("attention"), config, "wqkv", "wo", interleaved=True)
        layer.norm("ffn_norm", "ffn_norm", hidden, feeds=FEED_FORWARD)
        feed_forward.add_gated(layer.at("feed_forward"), hidden, width, feed_forward.NUMBERED)


class InternLM3(Llama):
    """The keys and defaults of transformers' `InternLM3Config`."""

    assumed_values = {"bias": False, "qkv_bias": False}

    vocab_size: Size = 128512
    intermediate_size: Size = 10240
    num_hidden_layers: Layers = 48
    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 128
    max_position_embeddings: Length = 32768
    rms_norm_eps: Positive = 1e-5


@family(InternLM3, "internlm3", "InternLM3ForCausalLM")
def internlm3(model: Model, config: InternLM3) -> None:
    """Map an InternLM3."""
    add_dense_llama(model, "llama", config)
