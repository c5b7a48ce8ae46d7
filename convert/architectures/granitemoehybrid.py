"""Granite 4: Mamba-2 layers between attention layers, with experts beside a shared one. Either part may be absent."""

from pydantic import AliasChoices, Field

from ..checkpoint.fields import Count, Size
from ..mapping.blocks import attention, embeddings, experts, granite, hybrid, hyperparameters, norms
from ..mapping.blocks.granite import WithMultipliers
from ..mapping.blocks.mamba import Mamba2Hybrid, add_mamba2, require_doubled_width, set_mamba2_keys
from ..mapping.blocks.rope import RopeSupport, add_rope, rope_of
from ..mapping.builder import Model
from ..mapping.family import family

# The published configs have the first name of each kind, and transformers now saves the second.
_MAMBA = ("mamba", "linear_attention")
_ATTENTION = ("attention", "full_attention")


class GraniteHybrid(WithMultipliers, Mamba2Hybrid):
    """The keys and defaults of transformers' `GraniteMoeHybridConfig`."""

    harmless_keys = {"init_method"}
    assumed_values = {"normalization_function": "rmsnorm"}

    layer_types: list[str] | None = Field(None, validation_alias=AliasChoices("layer_types", "layers_block_type"))
    position_embedding_type: str | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Size = 1024

    @property
    def attends(self) -> list[bool]:
        """For each layer, whether it has attention in place of a Mamba mixer."""
        if self.layer_types is None:
            return [False] * self.num_hidden_layers
        return [kind in _ATTENTION for kind in self.layer_types]


@family(GraniteHybrid, "granitemoehybrid", "GraniteMoeHybridForCausalLM")
def granite_hybrid(model: Model, config: GraniteHybrid) -> None:
    """Map a Granite 4. One with no Mamba layer is a plain Granite to llama.cpp."""
    attends, hidden, bias = config.attends, config.hidden_size, config.attention_bias
    _set_keys(model, config)
    embeddings.add_with_head_and_norm(model, config)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, hidden)
        if attends[layer.index]:
            attention.add_projections(layer, config, paired=True, bias=bias, out_bias=bias)
        else:
            add_mamba2(layer.at("mamba"), config.mixer)
        if config.num_local_experts:
            granite.add_routed(layer, config.num_local_experts, hidden, config.intermediate_size)
            granite.add_shared(layer, hidden, config.shared_intermediate_size)
        else:
            granite.add_shared(layer, hidden, config.shared_intermediate_size, suffix="")


def _set_keys(model: Model, config: GraniteHybrid) -> None:
    has_rope = config.position_embedding_type == "rope"
    if all(config.attends):
        hyperparameters.set_architecture(model, "granitemoe" if config.num_local_experts else "granite", config)
        model.require(has_rope or not config.num_local_experts, "experts with neither RoPE nor Mamba layers")
    else:
        hyperparameters.set_architecture(model, "granitehybrid", config)
        hybrid.set_attending_layers(model, config, config.attends)
        require_doubled_width(model, config.mixer)
        set_mamba2_keys(model, config.mixer)
    hybrid.require_layer_types(model, config, *_MAMBA, *_ATTENTION)
    granite.set_multipliers(model, config)

    model.set({"rope.scaling.finetuned": has_rope})  # Granite's switch for RoPE
    if has_rope:
        add_rope(model, rope_of(config), config.head_size, RopeSupport.FREQ_FACTORS)

    if config.num_local_experts:
        model.require(config.num_experts_per_tok, "experts, and none of them for each token")
        experts.set_counts(model, config.num_local_experts, config.num_experts_per_tok, None)
        model.set({"expert_shared_feed_forward_length": config.shared_intermediate_size})
    else:
        model.set({"feed_forward_length": config.shared_intermediate_size})
