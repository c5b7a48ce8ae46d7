"""SmolLM3."""

from ..checkpoint.fields import Flag, Layers, Length, Positive, Size
from ..mapping.blocks import attention
from ..mapping.blocks.llama import Llama, add_dense_llama
from ..mapping.blocks.rope import RopeSupport, require_no_rope_in_every_fourth
from ..mapping.builder import Model
from ..mapping.family import family


class SmolLm3(Llama):
    """The keys and defaults of transformers' `SmolLM3Config`."""

    harmless_keys = {"max_window_layers"}

    vocab_size: Size = 128256
    hidden_size: Size = 2048
    num_hidden_layers: Layers = 36
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Length = 32768
    rope_theta: Positive | None = 2e6
    tie_word_embeddings: Flag = True
    no_rope_layers: list[bool] | None = None  # true means that the layer does have RoPE
    no_rope_layer_interval: Size = 4
    use_sliding_window: Flag = False
    sliding_window: Length | None = None


@family(SmolLm3, "smollm3", "SmolLM3ForCausalLM")
def smollm3(model: Model, config: SmolLm3) -> None:
    """Map a Llama with no RoPE in every fourth layer."""
    add_dense_llama(model, "smollm3", config, RopeSupport.BASIC)
    model.require(not config.attention_bias and not config.mlp_bias, "attention_bias or mlp_bias")
    require_no_rope_in_every_fourth(
        model, config.num_hidden_layers, config.no_rope_layers, config.no_rope_layer_interval
    )
    attention.limit_context_to_window(model, config, config.sliding_window if config.use_sliding_window else None)
