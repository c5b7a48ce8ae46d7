"""Settings that libmtmd has no key for."""

from typing import Any

from gguf_tools.storage.documents import Document

from .builder import Projector


def require_defaults(model: Projector, settings: Document, fixed: type[Document]) -> None:
    """Refuse `settings` unless each field of its base class `fixed` has its default, which libmtmd hard-codes."""
    for name, field in fixed.model_fields.items():
        value = getattr(settings, name)
        model.require(value == field.default, f"{name} = {value!s:.80} in a tower")


class AxialRope(Document):
    """A tower's RoPE, in either generation of its config."""

    rope_theta: float | None = None
    rope_parameters: dict[str, Any] | None = None

    def require_theta(self, model: Projector, theta: float) -> None:
        """Refuse any RoPE but the plain one with `theta`, which is transformers' default too."""
        stated = self.rope_parameters or {}
        kind = stated.get("rope_type", "axial")
        model.require(kind in ("axial", "default"), f"a tower with RoPE of the type {kind!s:.80}")
        stated_theta = stated.get("rope_theta") or self.rope_theta or theta
        model.require(stated_theta == theta, f"a tower with a rope_theta of {stated_theta!s:.80}")
