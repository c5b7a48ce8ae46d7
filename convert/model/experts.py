"""Mixtures of experts, stored one by one or fused."""

import numpy as np

from gguf_tools.operations import stack, take

from .builder import Model, Role, Scope


def add_expert_keys(model: Model, count: int, used: int, width: int) -> None:
    model.require(used <= count, f"{used} of {count} experts for each token")
    model.set({"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width})


def routed_experts(block: Scope, count: int, hidden: int, width: int) -> None:
    experts = block.at("experts")
    if experts.has("gate_up_proj"):
        both = experts.read("gate_up_proj", count, 2 * width, hidden)
        gate, up = (take(both, -2, np.arange(width) + first) for first in (0, width))
        down = experts.read("down_proj", count, hidden, width)
    else:
        gate, up, down = (
            stack([experts.read(f"{index}.{name}.weight", *shape) for index in range(count)])
            for name, shape in (
                ("gate_proj", (width, hidden)),
                ("up_proj", (width, hidden)),
                ("down_proj", (hidden, width)),
            )
        )
    for name, source in (("gate", gate), ("up", up), ("down", down)):
        block.put(f"ffn_{name}_exps.weight", source, Role.MATMUL)
