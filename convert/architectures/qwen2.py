"""Qwen2 and Qwen2.5."""

from ..model import decoder
from ..model.builder import Model
from ..model.config import Count, Decoder, Flag, Length, Size
from ..model.family import family
from ..model.rope import add_rope, rope_of


class Qwen2(Decoder):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Length = 32768
    use_sliding_window: Flag = False
    sliding_window: Length | None = 4096
    max_window_layers: Count = 28

    @property
    def window(self) -> int | None:
        """The sliding window, if any layer has one."""
        by_depth = self.max_window_layers < self.num_hidden_layers
        slides = by_depth if self.layer_types is None else "sliding_attention" in self.layer_types
        return self.sliding_window if self.use_sliding_window and slides else None


def begin_qwen(model: Model, architecture: str, config: Qwen2) -> None:
    decoder.begin(model, architecture, config)
    decoder.limit_to_window(model, config, config.window)
    add_rope(model, rope_of(config), config.head_size)
    decoder.embedding_and_head(model, config)
    model.root.norm("output_norm", "norm", config.hidden_size)


@family(Qwen2, "qwen2", "Qwen2ForCausalLM")
def qwen2(model: Model, config: Qwen2) -> None:
    begin_qwen(model, "qwen2", config)
    model.require(config.q_size == config.hidden_size, "heads that do not add up to hidden_size")
    for layer in model.layers(config.num_hidden_layers):
        decoder.layer_norms(layer, config.hidden_size)
        decoder.attention(layer, config, bias=True)
        decoder.gated_mlp(layer.at("mlp"), config.hidden_size, config.intermediate_size)
