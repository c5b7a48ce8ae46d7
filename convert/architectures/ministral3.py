"""Mistral 3. Its multimodal class may also wrap a plain Mistral."""

from typing import Any

from ..checkpoint.fields import Layers, Length, Positive, Size
from ..mapping.blocks import attention
from ..mapping.blocks.llama import Mistral, add_dense_llama
from ..mapping.blocks.rope import rope_of
from ..mapping.builder import Model
from ..mapping.family import family

_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}


class Ministral3(Mistral):
    """The keys and defaults of transformers' `Ministral3Config`."""

    vocab_size: Size = 131072
    num_hidden_layers: Layers = 34
    head_dim: Size | None = 128
    max_position_embeddings: Length = 262144
    rms_norm_eps: Positive = 1e-5
    sliding_window: Length | None = None
    rope_parameters: dict[str, Any] | None = _ROPE | {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}


@family(Ministral3, "ministral3", "Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")
def ministral3(model: Model, config: Ministral3) -> None:
    """Map a Mistral whose attention temperature grows with the position."""
    add_dense_llama(model, "mistral3", config)
    attention.limit_context_to_window(model, config, config.sliding_window)
    rope = rope_of(config)
    model.set(
        {
            "attention.temperature_scale": rope.llama_4_scaling_beta,
            "rope.scaling.original_context_length": rope.original_max_position_embeddings,
        }
    )
