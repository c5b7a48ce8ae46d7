"""Refuse a tower's settings where they differ from what libmtmd has built in."""

from typing import Annotated

from pydantic import Field

from gguf_tools.storage.documents import Document

from ...checkpoint.fields import Positive
from .builder import Projector

GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
USUAL_THETA = 1e4


class TowerRope(Document):
    """A tower's `rope_parameters`."""

    rope_type: str | None = None
    rope_theta: Positive | None = None
    partial_rotary_factor: Annotated[Positive, Field(le=1)] = 1.0


class Rotary(Document):
    """The config of a tower with RoPE. transformers 4 saved the theta by itself."""

    rope_parameters: TowerRope | None = None
    rope_theta: Positive | None = None


def require_settings(projector: Projector, settings: Document, **fixed: object) -> None:
    """Refuse settings that differ from the `fixed` values."""
    for name, value in fixed.items():
        stated = getattr(settings, name)
        projector.require(stated == value, f"{name} = {stated!s:.80} in place of {value}")


def require_defaults(projector: Projector, settings: Document, fixed: type[Document]) -> None:
    """Refuse `settings` unless each field of its base class `fixed` has its default."""
    require_settings(projector, settings, **{name: field.default for name, field in fixed.model_fields.items()})


def require_rope(
    projector: Projector, tower: Rotary, theta: float, rope_type: str = "default", can_be_partial: bool = False
) -> None:
    """Refuse RoPE of another theta or type than libmtmd's, or over part of a head."""
    rope = tower.rope_parameters or TowerRope()
    stated_theta = rope.rope_theta or tower.rope_theta or USUAL_THETA
    projector.require(stated_theta == theta, f"rope_theta = {stated_theta:g} in place of {theta:g}")
    projector.require(rope.rope_type in (None, "default", rope_type), f"RoPE of the type {rope.rope_type!s:.80}")
    projector.require(can_be_partial or rope.partial_rotary_factor == 1, "RoPE over part of a head")
