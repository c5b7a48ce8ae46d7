"""The text model of CogVLM and CogVLM2: a Llama whose layers have a second set of weights for an image's tokens.

It is written as that Llama. llama.cpp's cogvlm architecture lacks CogVLM2's attention, and when asked for the logits
of a prompt's last token it gives those of the first.
"""

from typing import Self

from pydantic import Field, model_validator

from ..checkpoint.fields import Size
from ..mapping.blocks import decoder, feed_forward, fused_attention, norms
from ..mapping.blocks.llama import Llama
from ..mapping.builder import Model
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers


class CogVlm(Llama):
    """The keys of the published configs."""

    harmless_keys = {"template_version"}
    other_parts = r"vision\.|layers\.\d+\.(self_attn|mlp)\.vision_"
    in_transformers = InTransformers(exists=False)

    num_key_value_heads: Size | None = Field(None, validation_alias="num_multi_query_heads")

    @model_validator(mode="after")
    def _set_theta(self) -> Self:
        """Each generation's code has it built in, and only the second states its key-value heads."""
        self.rope_theta = 5e5 if self.num_key_value_heads else 1e4
        return self


@family(CogVlm, "cogvlm", "CogVLMForCausalLM")
def cogvlm(model: Model, config: CogVlm) -> None:
    """Map the weights that text passes through."""
    hidden = config.hidden_size
    decoder.begin(model, "llama", config, refuses_bias=True)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, hidden)
        fused_attention.add_split(
            layer.at("self_attn"), config, "language_expert_query_key_value", "language_expert_dense"
        )
        feed_forward.add_gated(layer.at("mlp.language_mlp"), hidden, config.intermediate_size)
