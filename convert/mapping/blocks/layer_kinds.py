"""Configs that list each layer's kind: sliding or full attention, a dense block or experts."""

from typing import Any

from pydantic import field_validator

from ..builder import Model
from ..config import Decoder

SLIDING, FULL = "sliding_attention", "full_attention"


class RopeByKind(Decoder):
    """A config whose `rope_parameters` has an entry for each kind of attention. A family gives their defaults."""

    @field_validator("rope_parameters")
    @classmethod
    def _check_kinds(cls, stated: dict[str, Any] | None) -> Any:
        if stated is None:
            return cls.model_fields["rope_parameters"].default
        if SLIDING not in stated and FULL not in stated:
            raise ValueError(f"this model needs an entry for {FULL} or {SLIDING}")
        return stated


def sliding_layers(config: Decoder, default: list[bool]) -> list[bool]:
    """Which layers have a sliding window: those that `layer_types` names, or with no such list the `default`."""
    if config.layer_types is None:
        return default
    return [kind == SLIDING for kind in config.layer_types]


def dense_layers(model: Model, config: Decoder, kinds: list[str] | None, default: int) -> list[bool]:
    """Which layers have no experts: those that `mlp_layer_types` names, or with no such list the first `default`."""
    layers = config.num_hidden_layers
    if kinds is None:
        return [index < default for index in range(layers)]
    model.require(len(kinds) == layers, f"{len(kinds)} mlp_layer_types for {layers} layers")
    return [kind != "sparse" for kind in kinds]


def set_leading_dense(model: Model, is_dense: list[bool]) -> None:
    """Write how many layers have no experts. Any that is not at the start is refused."""
    count = sum(is_dense)
    model.require(all(is_dense[:count]), "a dense layer after one with experts")
    model.set({"leading_dense_block_count": count})
