"""The spec of the projector: the `mmproj` file, with a multimodal model's vision and audio towers."""

from dataclasses import dataclass

import gguf

from gguf_tools.common.diagnostics import Diagnostic
from gguf_tools.common.errors import Error, raise_all, some
from gguf_tools.container.values import Metadata, natural
from gguf_tools.runtimes.projectors import vision
from gguf_tools.storage.documents import validated

from ..mapping.blocks.attention import KV_CACHE_SCALES
from ..mapping.builder import Mapped
from ..mapping.text_config import towers_of
from ..mapping.towers.builder import Projector
from ..mapping.weights import Weights
from ..options import MappingOptions
from ..projectors import all_kinds, kind_of
from .description import describe, general_keys, identity_keys, read_override
from .loading import Checkpoint
from .mapped import image_differences

PREFIX = "mmproj-"


@dataclass(frozen=True)
class MappedProjector:
    """The keys and the tensors that libmtmd expects, before any type is chosen."""

    model: Projector
    about: gguf.Metadata
    metadata: Metadata
    tensors: dict[str, Mapped]
    warnings: list[Diagnostic]


def check_projector(checkpoint: Checkpoint) -> None:
    """Raise `Error` if the configs show that the checkpoint gives no projector. No weight is read or downloaded."""
    _built(checkpoint, None)


def map_projector(checkpoint: Checkpoint, options: MappingOptions) -> MappedProjector:
    """Map the towers. Raises one `Error` that lists all that is wrong with them."""
    check_projector(checkpoint)
    earlier_warnings = len(checkpoint.warnings)
    weights = checkpoint.open_weights()
    model = _built(checkpoint, weights)
    towers = "|".join(filter(None, (towers_of(checkpoint.whole_config), checkpoint.config.other_parts)))
    weights.drop(f"(?!{towers})")  # the text model
    weights.drop(KV_CACHE_SCALES)  # a tower has no cache
    raise_all(checkpoint.folder.label, weights.all_problems())
    warnings = [*checkpoint.warnings[earlier_warnings:], *weights.format.warnings, *model.warnings]
    if "vision" in model.types:
        warnings += image_differences(checkpoint)

    override = read_override(options.metadata, options.model_name)
    parameters = sum(mapped.source.rows * mapped.source.row_length for mapped in model.tensors.values())
    about = describe(checkpoint.folder, parameters, override, warnings)
    metadata = identity_keys(model.architecture, "mmproj") | general_keys(about) | _type_keys(model) | model.keys
    return MappedProjector(model, about, metadata, _as_libmtmd_reads_them(model), list(dict.fromkeys(warnings)))


def _built(checkpoint: Checkpoint, weights: Weights | None) -> Projector:
    config = checkpoint.whole_config
    kind = kind_of(config)
    if kind is None:
        if towers_of(config) is None and checkpoint.config.other_parts is None:
            raise Error(f"{checkpoint.folder.label} has no vision or audio tower. Convert it without a projector.")
        raise Error(
            f"No projector is written for the model type {config.get('model_type')!s:.80}, only for "
            f"{some(all_kinds(), 100)}. Convert the text model alone."
        )
    text_width = getattr(checkpoint.config, "hidden_size", None) or checkpoint.text_config["hidden_size"]
    model = Projector(checkpoint.folder, weights, text_width)
    kind.build(model, validated(kind.config, config, "config.json"))
    return model


def _type_keys(model: Projector) -> Metadata:
    """One key names the type of all towers. Only if they differ does each have its own."""
    if len(distinct := set(model.types.values())) == 1:
        return {"clip.projector_type": natural(distinct.pop())}
    return {f"clip.{modality}.projector_type": natural(name) for modality, name in model.types.items()}


def _as_libmtmd_reads_them(model: Projector) -> dict[str, Mapped]:
    """The tensors, with up and down exchanged in the layers where libmtmd will exchange them back."""
    tensors = dict(model.tensors)
    record = vision.TOWERS.get(model.types.get("vision", ""))
    if not (record and record.swaps_square_ffn):
        return tensors
    for name, mapped in model.tensors.items():
        is_down = name.startswith("v.blk.") and name.endswith("ffn_down.weight")
        if is_down and mapped.source.rows == mapped.source.row_length:
            layer = name.removesuffix("ffn_down.weight")
            for suffix in ("weight", "bias"):
                up, down = f"{layer}ffn_up.{suffix}", f"{layer}ffn_down.{suffix}"
                if up in tensors and down in tensors:
                    tensors[up], tensors[down] = tensors[down], tensors[up]
    return tensors
