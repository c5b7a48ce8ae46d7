"""Granite, dense and MoE: a Llama with four multipliers."""

from pydantic import Field

from gguf_tools.common.diagnostics import major_difference

from ..checkpoint.fields import Count, Size
from ..mapping.blocks import experts
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.blocks.granite import WithMultipliers, add_routed, add_shared, set_multipliers
from ..mapping.blocks.llama import add_dense_llama, llama_layers
from ..mapping.builder import Model
from ..mapping.family import family


class Granite(WithMultipliers):
    """The keys and defaults of transformers' `GraniteConfig`."""

    # Granite Vision adds image features before some layers. The map pairs a layer of its tower with one of these.
    deepstack_layer_map: list[tuple[int, int]] | None = None
    spatial_target_layers: list[int] | None = None


class GraniteMoe(Granite):
    """The keys and defaults of transformers' `GraniteMoeConfig` and `GraniteMoeSharedConfig`."""

    num_local_experts: Size = Field(8, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 2
    shared_intermediate_size: Count = 0


@family(Granite, "granite", "GraniteForCausalLM")
def granite(model: Model, config: Granite) -> None:
    """Map a dense Granite."""
    add_dense_llama(model, "granite", config)
    set_multipliers(model, config)
    _set_deepstack_mapping(model, config)


@family(GraniteMoe, "granitemoe", "GraniteMoeForCausalLM")
@family(GraniteMoe, "granitemoeshared", "GraniteMoeSharedForCausalLM")
def granite_moe(model: Model, config: GraniteMoe) -> None:
    """Map a Granite with experts in every layer, and perhaps a shared one."""
    count, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size
    for layer in llama_layers(model, "granitemoe", config):
        add_routed(layer, count, hidden, width)
        if config.shared_intermediate_size:
            add_shared(layer, hidden, config.shared_intermediate_size)
    set_multipliers(model, config)
    experts.set_counts(model, count, config.num_experts_per_tok, None)
    model.set({"expert_shared_feed_forward_length": config.shared_intermediate_size or None})


def _set_deepstack_mapping(model: Model, config: Granite) -> None:
    """For each layer, the projector whose features are added before it. The first projector gives the embeddings."""
    count = config.num_hidden_layers
    targets = [layer for _, layer in config.deepstack_layer_map or []] + (config.spatial_target_layers or [])
    targets.sort(key=lambda layer: layer % count)  # the order in which the projector's file has them
    if not targets:
        return
    projectors = {layer % count: index for index, layer in enumerate(targets) if index > 0 and -count <= layer < count}
    if len(projectors) < len(targets) - 1:
        text = (
            f"Image features go to the layers {targets!s:.200}, which are not distinct layers of the model. llama.cpp "
            f"adds only 1 of the {len(targets)} sets, at the input."
        )
        model.image_differences.append(major_difference("deepstack-layers", "deepstack_layer_map", text))
        return
    model.set({"deepstack_mapping": [projectors.get(layer, -1) for layer in range(count)]})
