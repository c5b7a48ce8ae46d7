"""Mamba-2."""

from typing import Any

from ..checkpoint.fields import Layers, Size
from ..mapping.blocks.mamba import Mamba2Mixer, MambaStack, add_mamba2, set_mamba2_keys, stack_mixers
from ..mapping.builder import Model
from ..mapping.family import family


class Mamba2(MambaStack):
    """The keys and defaults of transformers' `Mamba2Config`."""

    harmless_keys = {"chunk_size", "time_step_rank", "norm_before_gate"}  # transformers always gates first

    vocab_size: Size = 32768
    num_hidden_layers: Layers = 64
    num_heads: Size = 128
    head_dim: Size | None = 64
    state_size: Size = 128
    n_groups: Size = 8
    time_step_limit: tuple[float, Any] = (0, None)

    @property
    def mixer(self) -> Mamba2Mixer:
        """The settings of the layers."""
        return Mamba2Mixer(
            hidden_size=self.hidden_size,
            inner_size=self.expand * self.hidden_size,
            state_size=self.state_size,
            conv_kernel=self.conv_kernel,
            has_conv_bias=self.use_conv_bias,
            heads=self.num_heads,
            groups=self.n_groups,
            time_step_limit=self.time_step_limit,
        )


@family(Mamba2, "mamba2", "Mamba2ForCausalLM")
def mamba2(model: Model, config: Mamba2) -> None:
    """Map a Mamba-2, such as Codestral Mamba."""
    for block in stack_mixers(model, "mamba2", config):
        add_mamba2(block, config.mixer)
    set_mamba2_keys(model, config.mixer)
