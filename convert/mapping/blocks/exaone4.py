"""The config that EXAONE 4 and EXAONE MoE share."""

from typing import Annotated

from pydantic import Field

from ...checkpoint.fields import Count, Length, Positive, Size
from ..config import Decoder, all_but_every
from .layer_kinds import sliding_layers


class Exaone4(Decoder):
    """The keys and defaults of transformers' `Exaone4Config`."""

    harmless_keys = {"mtp_share_layers", "mtp_loss_scaling_factor", "mtp_layer_types", "mtp_sliding_windows"}

    vocab_size: Size = 102400
    intermediate_size: Size = 16384
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Length = 2048
    rms_norm_eps: Positive = 1e-5
    sliding_window: Length | None = 4096
    # A period, or letters that repeat: L for a local layer, and G for a global one.
    sliding_window_pattern: Count | Annotated[str, Field(pattern="^[LG]+$")] | None = 4
    num_nextn_predict_layers: Count | None = None

    @property
    def slides(self) -> list[bool]:
        """Which layers have the sliding window. In a model with a window, only they have RoPE."""
        pattern, layers = self.sliding_window_pattern, self.num_hidden_layers
        if not self.sliding_window:
            return [False] * layers
        if isinstance(pattern, str):
            return sliding_layers(self, [pattern[index % len(pattern)] == "L" for index in range(layers)])
        return sliding_layers(self, all_but_every(pattern or 1, layers))
