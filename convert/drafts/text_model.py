"""The draft of the text model."""

from gguf_tools.planning.draft import Draft

from ..options import PackedOptions
from .default_types import typed_draft
from .mapped import MappedModel


def text_draft(model: MappedModel, options: PackedOptions) -> Draft:
    """The file that the model becomes if no type is asked for: 16-bit floats, and packed weights as they are."""
    return typed_draft(model.metadata, model.tensors, model.warnings, options)
