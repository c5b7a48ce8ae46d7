"""What the dense and the MoE Granite with sliding windows share."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from ...checkpoint.fields import Length
from ..builder import Model, Scope
from . import attention
from .granite import WithMultipliers, set_multipliers
from .layer_kinds import sliding_layers
from .llama import llama_layers


class GraniteSwaBase(WithMultipliers):
    """The keys that transformers' `GraniteSWAConfig` and `GraniteMoeSWAConfig` share."""

    sliding_window: Length = 128
    layer_rope_theta: list[Annotated[float, Field(ge=0, lt=1e30)] | None] | None = None  # zero means no RoPE


def granite_swa_layers(model: Model, config: GraniteSwaBase) -> Iterator[Scope]:
    """Map all but the feed-forward blocks, and yield each layer so that the caller can map its own."""
    layers = config.num_hidden_layers
    thetas = {theta for theta in config.layer_rope_theta or () if theta}
    if thetas:
        config = _with_theta(config, max(thetas))
    for layer in llama_layers(model, "granite_swa", config):
        layer.put("attn_sinks.weight", layer.read("self_attn.sinks", config.num_attention_heads))
        yield layer
    slides = sliding_layers(config, [index % 4 != 0 for index in range(layers)])
    if any(slides):
        attention.set_sliding_window(model, config.sliding_window, slides)
    else:  # llama.cpp aborts with no sliding layer, and a window over the whole context hides nothing
        attention.set_sliding_window(model, config.max_position_embeddings, [True] * layers)
    set_multipliers(model, config)
    if config.layer_rope_theta is not None:
        model.require(len(thetas) <= 1, "several values of layer_rope_theta")
        model.require(len(config.layer_rope_theta) == layers, f"a layer_rope_theta that is not for {layers} layers")
        model.set({"attention.rope_pattern": [bool(theta) for theta in config.layer_rope_theta]})


def _with_theta(config: GraniteSwaBase, theta: float) -> GraniteSwaBase:
    """The layers' own theta wins over the one in the RoPE settings."""
    parameters = (config.rope_scaling or config.rope_parameters or {}) | {"rope_theta": theta}
    return config.model_copy(update={"rope_scaling": None, "rope_parameters": parameters})
