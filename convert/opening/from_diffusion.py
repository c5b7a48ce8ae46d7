"""A diffusion model as the source: its keys, and the type of each tensor when none is asked for."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from gguf_tools.common.diagnostics import note
from gguf_tools.common.errors import Error, some
from gguf_tools.container import types
from gguf_tools.container.types import GgmlType
from gguf_tools.container.values import Kind, Metadata, natural
from gguf_tools.options.declaration import flag_of
from gguf_tools.planning.model_spec import ModelSpec, Weight
from gguf_tools.planning.plan import (
    FILE_TYPE_KEY,
    QUANTIZATION_VERSION,
    QUANTIZATION_VERSION_KEY,
    PlannedTensor,
    planned,
)
from gguf_tools.planning.reasons import Action, Cause, Reason
from gguf_tools.runtimes.diffusion import GGML_RANK
from gguf_tools.runtimes.matmuls import profiles_for
from gguf_tools.tensors.sources import Source

from ..checkpoint.components import file_prefix, home_of
from ..checkpoint.folder import Folder
from ..checkpoint.members import model_files, versions_of
from ..options import CheckpointOptions
from .acceptance import with_acceptance
from .default_types import half_type
from .description import describe, general_keys, read_override, side_file_name
from .diffusion_model import map_network
from .source import ModelSource, OpenedModel

# Nothing stays packed, so the two options for packed weights ask for what happens anyway.
_OPTIONS_TAKEN = {"revision", "remote", "accept", "model_name", "metadata", "requantize", "fp8_as_q8"}
_SMALL = 1 << 16  # values: modulations and position biases, which the runtimes add to their states
_HALVES = (types.BF16, types.F16)


class DiffusionSource(ModelSource):
    """A denoiser or a text encoder that no llama.cpp runs."""

    def __init__(self, folder: Folder, options: CheckpointOptions, *, headers_only: bool = False) -> None:
        if foreign := [flag_of(it) for it, value in options.items() if value and it.name not in _OPTIONS_TAKEN]:
            raise Error(f"{folder.label} is a diffusion model, which has no use for {some(foreign)}. Leave that out.")
        self._folder, self._options = folder, options
        self._override = read_override(options.mapping.metadata, options.mapping.model_name)
        self.is_streamed = folder.streams_weights
        if not (folder.is_local or self.is_streamed):
            folder.is_only_planned = True
            if not headers_only:  # the headers show what is refused, before gigabytes come
                self.download_bytes = 2 * sum(map(math.prod, map_network(folder).shapes.values()))
                folder.is_only_planned = False

    @property
    def runs_by_itself(self) -> bool:
        """It takes a whole pipeline to run it on a prompt."""
        return False

    @property
    def files(self) -> list[Path]:
        """Its files on disk."""
        return model_files(self._folder)

    def versions(self) -> dict[str, str]:
        """The digest of each file that was read, and any commit on the Hub."""
        return versions_of(self._folder)

    def models(self) -> list[OpenedModel]:
        """Its one model."""
        folder, mapped = self._folder, map_network(self._folder)
        network, shapes = mapped.network, mapped.shapes
        about = describe(folder, sum(map(math.prod, shapes.values())), self._override, mapped.warnings)
        tensors = {network.prefix + name: source for name, source in mapped.tensors.items()}
        spec = _spec_of(mapped.keys | general_keys(about), tensors).with_warnings(mapped.warnings)
        model = OpenedModel(spec, home_of(folder), partial(side_file_name, file_prefix(folder), about))
        (model,) = with_acceptance([model], self._options.accept)
        if max(map(len, shapes.values())) > GGML_RANK:  # see `checking.diffusion`
            scalars = {key: value for key, value in model.spec.metadata.items() if value.kind != Kind.ARRAY}
            model = replace(model, spec=replace(model.spec, metadata=scalars))
        return [model]


def _spec_of(metadata: Metadata, sources: dict[str, Source]) -> ModelSpec:
    """Only the matmul weights of the runtime's profile follow a type. F32 is for all, so that a file can be exact."""
    half, profiles = half_type(sources.values()), profiles_for(metadata, ())
    tensors, weights = [], {}
    for name, source in sources.items():
        is_matmul = any(profile.takes(name, source.shape) for profile in profiles)
        if is_matmul or (len(source.shape) > 1 and math.prod(source.shape) > _SMALL):
            is_kernel = len(source.shape) > 2  # diffusers reads BF16 and blocks only in a linear layer
            tensors.append(_in_16_bits(name, source, types.F16 if is_kernel else half, is_kernel))
            weights[name] = Weight(source, (), is_matmul, is_matmul, is_kernel=is_kernel, follows_f32=True)
        else:
            tensors.append(PlannedTensor(name, source, types.F32, Action.KEPT, Reason(Cause.NOT_A_MATMUL), False))
    assert half.file_type is not None
    metadata = metadata | {
        FILE_TYPE_KEY: natural(half.file_type),
        QUANTIZATION_VERSION_KEY: natural(QUANTIZATION_VERSION),
    }
    packed = [name for name in weights if sources[name].is_quantized]
    text = f"Decoded {some(packed, 3)}: the runtimes of diffusion models read no FP8 and no scales from a GGUF file."
    return ModelSpec(metadata, tensors, weights, [note("decoded", packed[0], text)] if packed else [])


def _in_16_bits(name: str, source: Source, kind: GgmlType, is_kernel: bool) -> PlannedTensor:
    if source.packing and source.packing.type in _HALVES and not is_kernel:
        kind = source.packing.type
    return planned(name, source, kind, Reason(Cause.DEFAULT_16_BITS))
