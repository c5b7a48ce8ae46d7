"""Qwen3-Next."""

from ..mapping.blocks import delta_net
from ..mapping.blocks.qwen import add_qwen_experts, set_qwen_experts
from ..mapping.blocks.qwen_hybrid import Qwen3Next, hybrid_layers
from ..mapping.builder import Model
from ..mapping.family import family


@family(Qwen3Next, "qwen3_next", "Qwen3NextForCausalLM")
def qwen3_next(model: Model, config: Qwen3Next) -> None:
    """Map a hybrid with experts, whose delta nets have fused input projections."""
    for layer in hybrid_layers(model, "qwen3next", config, delta_net.add_fused):
        add_qwen_experts(layer.at("mlp"), config)
    set_qwen_experts(model, config, normalizes=True)
