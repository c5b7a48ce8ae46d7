"""The settings of LLaVA's head, two linear layers on a tower's hidden states, which Mistral's models have too."""

from typing import Literal

from gguf_tools.storage.documents import Document

from .builder import Projector


class LlavaHead(Document):
    """The keys of config.json that describe the head, with LLaVA's defaults."""

    projector_hidden_act: str = "gelu"
    multimodal_projector_bias: bool = True
    vision_feature_layer: int | list[int] = -2
    vision_feature_select_strategy: Literal["default", "full"] = "default"  # the default drops the first token

    def depths(self, model: Projector, layers: int) -> list[int]:
        """How many of a tower's layers come before each hidden state that the head reads.

        Raises `Error` if libmtmd cannot give those states in that order.
        """
        stated = self.vision_feature_layer
        indices = [stated] if isinstance(stated, int) else stated
        depths = [index if index >= 0 else layers + 1 + index for index in indices]
        feature = f"the vision_feature_layer {stated!s:.80} of {layers} layers"
        model.require(depths and depths == sorted(set(depths)), feature)
        model.require(depths[0] >= 0 and 0 < depths[-1] <= layers, feature)
        return depths

    def require_gelu(self, model: Projector) -> None:
        """Refuse any other activation between the two layers."""
        is_gelu = self.projector_hidden_act in ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
        model.require(is_gelu, f"the projector_hidden_act {self.projector_hidden_act:.80}")


def later_layers(depth: int, layers: int) -> str:
    """A regular expression for the numbers of the layers from `depth` on, each with its dot."""
    return "(" + "|".join(map(str, range(depth, layers))) + r")\."
