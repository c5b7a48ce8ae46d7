"""Granite with experts, sliding windows and attention sinks."""

from pydantic import Field

from ..checkpoint.fields import Count, Size
from ..mapping.blocks import experts
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.blocks.granite_swa import GraniteSwaBase, granite_swa_layers
from ..mapping.blocks.sparse_mlp import stored_name
from ..mapping.builder import Model, Role, Scope
from ..mapping.family import family


class GraniteMoeSwa(GraniteSwaBase):
    """The keys and defaults of transformers' `GraniteMoeSWAConfig`."""

    num_local_experts: Size = Field(8, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 2
    shared_intermediate_size: Count = 0


@family(GraniteMoeSwa, "granitemoe_swa", "GraniteMoeSWAForCausalLM")
def granitemoe_swa(model: Model, config: GraniteMoeSwa) -> None:
    """Map a Granite with sliding windows, experts in every layer, and perhaps a shared one."""
    hidden, shared_width = config.hidden_size, config.shared_intermediate_size
    for layer in granite_swa_layers(model, config):
        _add_experts(layer.at("block_sparse_moe"), config.num_local_experts, hidden, config.intermediate_size)
        if shared_width:  # llama.cpp takes its gate and up as one matrix
            layer.linear("ffn_up_shexp", "shared_mlp.input_linear", 2 * shared_width, hidden)
            layer.linear("ffn_down_shexp", "shared_mlp.output_linear", hidden, shared_width)
    experts.set_counts(model, config.num_local_experts, config.num_experts_per_tok, None)
    model.set({"expert_shared_feed_forward_length": shared_width or None})


def _add_experts(block: Scope, count: int, hidden: int, width: int) -> None:
    experts.add_router(block, count, hidden, "router.layer" if block.has("router.layer.") else "router")
    if block.has("experts.0."):
        experts.add_routed(block, count, hidden, width)
        return
    gate_up = stored_name(block, "experts.gate_up_proj", "input_linear.weight")
    down = stored_name(block, "experts.down_proj", "output_linear.weight")
    block.put("ffn_gate_up_exps.weight", block.read(gate_up, count, 2 * width, hidden), Role.MATMUL)
    block.put("ffn_down_exps.weight", block.read(down, count, hidden, width), Role.MATMUL)
