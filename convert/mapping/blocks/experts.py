"""Mixtures of experts, stored one by one or fused."""

from enum import IntEnum

import numpy as np
from pydantic import AliasChoices, Field

from gguf_tools.tensors.operations import stack, take
from gguf_tools.tensors.sources import Source

from ...checkpoint.fields import Count, Flag, Positive, Size
from ..builder import Model, Role, Scope
from ..config import Decoder

EXPERT_COUNT = AliasChoices("num_local_experts", "num_experts", "n_routed_experts")


class Gating(IntEnum):
    SOFTMAX = 1
    SIGMOID = 2


class GroupedExperts(Decoder):
    """Routing as DeepSeek has it: the best experts within the best groups, beside shared ones."""

    n_routed_experts: Size = Field(validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size
    n_shared_experts: Count | None = 1
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.0
    norm_topk_prob: Flag = True


def add_expert_keys(model: Model, count: int, used: int, width: int | None) -> None:
    model.require(used <= count, f"{used} of {count} experts for each token")
    model.set({"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width})


def add_grouped_keys(model: Model, config: GroupedExperts, gating: Gating) -> None:
    count, groups, chosen = config.n_routed_experts, config.n_group or 1, config.topk_group or 1
    add_expert_keys(model, count, config.num_experts_per_tok, config.moe_intermediate_size)
    if chosen >= groups:
        groups = chosen = 1
    model.require(groups == 1 or (count % groups == 0 and count >= 2 * groups), f"{count} experts in {groups} groups")
    model.set(
        {
            "expert_shared_count": config.n_shared_experts or 0,
            "expert_group_count": groups,
            "expert_group_used_count": chosen,
            "expert_gating_func": int(gating),
            "expert_weights_scale": config.routed_scaling_factor,
            "expert_weights_norm": config.norm_topk_prob,
        }
    )


def router(block: Scope, count: int, hidden: int, module: str = "gate", *, bias: bool = False) -> None:
    block.linear("ffn_gate_inp", module, count, hidden, role=Role.FLOAT, bias=bias)


def balancing_bias(block: Scope, count: int) -> None:
    """It shifts which experts are chosen, but not their weights."""
    block.put("exp_probs_b.bias", block.read("e_score_correction_bias", count))


def each_expert(experts: Scope, count: int, module: str, outputs: int, inputs: int) -> Source:
    """One projection of all experts, from a fused parameter or from a layer for each."""
    if experts.has(module):
        return experts.read(module, count, outputs, inputs)
    return stack([experts.read(f"{index}.{module}.weight", outputs, inputs) for index in range(count)])


def halves(both: Source) -> tuple[Source, Source]:
    half = np.arange(both.matrix_rows // 2)
    return take(both, -2, half), take(both, -2, half + len(half))


def put_projections(block: Scope, gate: Source, up: Source, down: Source, suffix: str = "_exps") -> None:
    for name, source in (("gate", gate), ("up", up), ("down", down)):
        block.put(f"ffn_{name}{suffix}.weight", source, Role.MATMUL)


def routed_experts(block: Scope, count: int, hidden: int, width: int, *, transposed: bool = False) -> None:
    """`transposed` is about fused experts: a layer for each expert is always a plain one."""
    experts = block.at("experts")
    if experts.has("gate_up_proj"):
        gate, up = halves(experts.read("gate_up_proj", count, 2 * width, hidden, transposed=transposed))
        down = experts.read("down_proj", count, hidden, width, transposed=transposed)
    else:
        names = ("w1", "w3", "w2") if experts.has("0.w1.") else ("gate_proj", "up_proj", "down_proj")
        gate, up = (each_expert(experts, count, name, width, hidden) for name in names[:2])
        down = each_expert(experts, count, names[2], hidden, width)
    put_projections(block, gate, up, down)
