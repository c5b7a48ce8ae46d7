"""Models in which some layers are recurrent, and the others attend."""

from ..builder import Model
from ..config import Decoder


def set_attending_layers(model: Model, config: Decoder, attends: list[bool]) -> None:
    """Write which layers attend. llama.cpp takes a layer with no key-value heads for a recurrent one."""
    require_causal(model, config)
    # llama.cpp aborts when it fills the inputs of a kind of layer that the graph lacks.
    model.require(any(attends), "no attention layer")
    model.require(not all(attends), "attention in every layer")
    model.set({"attention.head_count_kv": [config.kv_heads if is_attention else 0 for is_attention in attends]})


def require_causal(model: Model, config: Decoder) -> None:
    """Refuse attention that reaches both ways, since llama.cpp runs recurrent layers on a prompt piece by piece."""
    model.require(config.is_causal is not False, "is_causal false")


def require_layer_types(model: Model, config: Decoder, *known: str) -> None:
    """Refuse any entry of `layer_types` that is not among `known`."""
    for kind in config.layer_types or ():
        model.require(kind in known, f"the layer type '{kind:.40}'")
