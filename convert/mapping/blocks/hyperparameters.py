"""The keys that every architecture has: its name, its sizes and its norms' epsilon."""

from ..builder import Model
from ..config import Decoder

# transformers' names for the activations that llama.cpp computes alike.
SILU = ("silu", "swish")
GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")  # llama.cpp has only the tanh form
SQUARED_RELU = ("relu2",)


def set_architecture(
    model: Model, architecture: str, config: Decoder, activations: tuple[str, ...] = SILU, *, rms: bool = True
) -> None:
    """Name llama.cpp's architecture and write its sizes. Call this first, since other keys go under that name.

    A config whose activation is not among `activations` is refused. `rms` is false for a model with LayerNorm.
    """
    model.architecture = architecture
    model.require(config.hidden_act in activations, f"the activation '{config.hidden_act:.40}'")
    epsilon_key = "attention.layer_norm_rms_epsilon" if rms else "attention.layer_norm_epsilon"
    model.set(
        {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "vocab_size": config.vocab_size,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.kv_heads,
            "attention.key_length": config.head_size,
            "attention.value_length": config.head_size,
            epsilon_key: config.rms_norm_eps,
        }
    )
    if config.is_causal is False:
        model.set({"attention.causal": False})
