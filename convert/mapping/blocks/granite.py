"""The config, the multipliers and the experts that the Granite models share."""

from ...checkpoint.fields import Positive
from ..builder import Model, Scope
from . import experts
from .llama import Llama


class WithMultipliers(Llama):
    """A Llama with Granite's four multipliers."""

    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


def set_multipliers(model: Model, config: WithMultipliers) -> None:
    """Write the four multipliers."""
    model.set(
        {
            "embedding_scale": config.embedding_multiplier,
            "residual_scale": config.residual_multiplier,
            "attention.scale": config.attention_multiplier,
            "logit_scale": config.logits_scaling,
        }
    )


def add_routed(layer: Scope, count: int, hidden: int, width: int) -> None:
    """Map a layer's router and experts, under their published names or transformers' own."""
    block = layer.at("block_sparse_moe")
    experts.add_router(block, count, hidden, "router" if block.has("router.weight") else "router.layer")
    if block.has("experts."):
        experts.add_routed(block, count, hidden, width)
    else:
        _add_fused(block, (count,), hidden, width, "_exps")


def add_shared(layer: Scope, hidden: int, width: int, suffix: str = "_shexp") -> None:
    """Map a layer's shared expert. With no `suffix`, it is the dense block of a model that has no others."""
    _add_fused(layer.at("shared_mlp"), (), hidden, width, suffix)


def _add_fused(block: Scope, stacked: tuple[int, ...], hidden: int, width: int, suffix: str) -> None:
    """`stacked` is the axis of the experts, or empty for the shared one."""
    gate_up = block.read("input_linear.weight", *stacked, 2 * width, hidden)
    gate, up = experts.split_gate_up(gate_up)
    down = block.read("output_linear.weight", *stacked, hidden, width)
    experts.put_projections(block, gate, up, down, suffix)
