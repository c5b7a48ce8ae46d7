"""The pipeline's step that turns `--quantized-layers` into types and tags."""

from dataclasses import replace

from gguf_tools.common.errors import Error
from gguf_tools.planning.output_spec import OutputSpec

from ..opening.source import ModelSource, OpenedModel
from .modules import mapped_model
from .request import Request


def with_layer_maps(source: ModelSource, model: OpenedModel, request: Request) -> Request:
    """The request, in which no output names a map any longer. Raises `Error` if one does not fit the model."""
    paths = [output.types.quantized_layers for output in request.outputs if output.types.quantized_layers]
    if not paths:
        return request
    from .quantized_layers import LayerMap, with_layer_map

    maps = {path: LayerMap(path) for path in paths}
    mapped = mapped_model(model, source.gguf)
    if mapped is None:
        raise Error("--quantized-layers is for a text model. Leave it out.")

    def resolved(output: OutputSpec) -> OutputSpec:
        path = output.types.quantized_layers
        return with_layer_map(output, maps[path], model.spec, mapped, is_rebuilt=bool(source.gguf)) if path else output

    return replace(request, outputs=list(map(resolved, request.outputs)), already_read=[*request.already_read, *paths])
