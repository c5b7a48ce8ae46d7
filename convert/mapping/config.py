"""The keys of config.json that most families share. Each family states its own defaults, which are transformers'."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from gguf_tools.common.limits import MAX_DIMENSION
from gguf_tools.storage.documents import Document

from ..checkpoint.fields import Flag, Layers, Length, Positive, Size
from .in_transformers import InTransformers


class Config(Document):
    """What every family's config has.

    A key of config.json that is no field, no alias of one and in neither list below gets a warning. A class adds to
    the lists of its bases, and `settings.py` has those that hold for every family.
    """

    # Keys that leave the outputs as they are, or whose effect shows in the tensors' names and shapes.
    harmless_keys: ClassVar[set[str]] = set()
    # Keys that the mapping does not read, with the one value that it is right for. Any other is refused.
    assumed_values: ClassVar[dict[str, object]] = {}
    # A regular expression for the first names of tensors that are no part of the text model, beyond the usual towers.
    other_parts: ClassVar[str | None] = None
    in_transformers: ClassVar[InTransformers] = InTransformers()

    vocab_size: Size
    tie_word_embeddings: Flag = False


class Decoder(Config):
    """A stack of transformer layers, under Llama's names. A family overrides the defaults and adds its own keys."""

    hidden_size: Size = 4096
    intermediate_size: Size
    num_hidden_layers: Layers = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Length
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    attention_bias: Flag = False
    layer_types: list[str] | None = None
    is_causal: bool | None = None

    rope_theta: Positive | None = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: Positive | None = None
    original_max_position_embeddings: Length | None = None

    @property
    def kv_heads(self) -> int:
        """The number of key-value heads."""
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """The size of one attention head."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def q_size(self) -> int:
        """The width of Q over all heads."""
        return self.num_attention_heads * self.head_size

    @property
    def kv_size(self) -> int:
        """The width of K, and of V, over all heads."""
        return self.kv_heads * self.head_size

    def layers_of(self, kind: str, period: int) -> list[bool]:
        """Which layers are of a kind. With no `layer_types`, all but the last of every `period` are."""
        if self.layer_types is None:
            return all_but_every(period, self.num_hidden_layers)
        return [each == kind for each in self.layer_types]

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} key-value heads do not divide {self.num_attention_heads} heads")
        if not 0 < self.q_size <= MAX_DIMENSION:
            raise ValueError(f"heads times head size is {self.q_size}, outside the limits of 1 and {MAX_DIMENSION}")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")
        return self


def all_but_every(period: int, layers: int) -> list[bool]:
    """A flag for each layer, which is false in the last of every `period`."""
    return [(index + 1) % period != 0 for index in range(layers)]
