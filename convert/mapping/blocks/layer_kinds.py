"""Configs that list each layer's kind of attention: sliding or full."""

from typing import Any

from pydantic import field_validator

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
