"""The draft of the text model."""

from gguf_tools.container.values import natural
from gguf_tools.planning.draft import Draft
from gguf_tools.planning.plan import (
    FILE_TYPE_KEY,
    QUANTIZATION_VERSION,
    QUANTIZATION_VERSION_KEY,
    commonest_type,
    weight_only_tags,
)
from gguf_tools.runtimes.precision import write_tags

from ..options import PackedOptions
from .default_types import default_types
from .mapped import MappedModel


def text_draft(model: MappedModel, options: PackedOptions) -> Draft:
    """The file that the model becomes if no type is asked for: 16-bit floats, and packed weights as they are."""
    warnings, metadata = list(model.warnings), dict(model.metadata)
    tensors, weights = default_types(metadata, model.tensors, options, warnings)
    quantized = commonest_type(tensor for tensor in tensors if tensor.type.is_quantized)
    kind = quantized or commonest_type(tensor for tensor in tensors if tensor.name in weights)
    if kind and kind.file_type is not None:
        metadata[FILE_TYPE_KEY] = natural(kind.file_type)
    metadata[QUANTIZATION_VERSION_KEY] = natural(QUANTIZATION_VERSION)
    write_tags(metadata, weight_only_tags(tensors))
    return Draft(metadata, tensors, weights, warnings)
