"""From a folder to a draft of the output."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gguf

from gguf_tools.common.errors import Error, raise_all, some
from gguf_tools.container.values import Metadata, natural
from gguf_tools.options import PathLike
from gguf_tools.planning.choose_types import Draft
from gguf_tools.planning.plan import FILE_TYPE_KEY, QUANTIZATION_VERSION, QUANTIZATION_VERSION_KEY, commonest_type
from gguf_tools.runtimes.precision import write_tags
from gguf_tools.storage.documents import validated

from .architectures import family_of, text_model
from .checkpoint.folder import Folder
from .checkpoint.inventory import read_tensors
from .checkpoint.names import canonical
from .checkpoint.opening import open_folder
from .drafts.default_types import Wishes, default_types
from .drafts.description import Override, describe, fit_name, general_keys
from .formats import detect_format
from .lora.folder import AdapterFolder, is_adapter, with_base
from .lora.merging import Adapter, Merging
from .mapping.blocks.pooling import add_pooling
from .mapping.builder import Mapped, Model
from .mapping.weights import Taken, Weights
from .tokenizer import Tokenizer, read_tokenizer

_OTHER_MODALITIES = r"((vision|audio)_(tower|model)|visual|(multi_modal|mm)_projector|embed_(vision|audio))\."


@dataclass(frozen=True)
class SourceModel:
    """A checkpoint under its own names, with every weight decoded."""

    folder: Folder
    model_type: str
    config: dict[str, Any]
    taken: Mapping[str, Taken]
    is_encoder: bool


@dataclass(frozen=True)
class MappedModel:
    """A checkpoint under llama.cpp's names, before any type is chosen."""

    source: SourceModel
    architecture: str
    about: gguf.Metadata
    metadata: Metadata
    tensors: dict[str, Mapped]
    warnings: list[str]


def map_model(
    folder: Folder, override: Override, *, vocab_only: bool, pre_tokenizer: str | None, drop_extra_tokens: bool
) -> MappedModel:
    warnings: list[str] = []
    whole = _read_config(folder)
    content = text_model(whole)
    family = family_of(content, warnings)
    adapter = Adapter(folder) if isinstance(folder, AdapterFolder) else None
    if adapter and (rows := adapter.embedding_rows):
        content = content | {"vocab_size": rows}
    elif not adapter and is_adapter(folder):
        warnings.append(
            "The folder's own weights are converted, without its adapter. To merge it, pass it as --base too."
        )
    config = validated(family.config, content, "config.json")
    model = Model(folder, None)
    family.build(model, config)  # with no weights first, so that a config is refused before they are downloaded

    problems: list[str] = []
    tokenizer = Tokenizer({}, strips_like_phi3=False)
    try:
        tokenizer = read_tokenizer(
            folder,
            content,
            config.vocab_size,
            warnings,
            pre_tokenizer=pre_tokenizer,
            drop_extra_tokens=drop_extra_tokens,
        )
    except Error as error:
        problems.append(str(error))
    if not vocab_only and (folder.is_local or not problems):
        try:
            weights = _read_weights(folder, whole, adapter, config.tie_word_embeddings, warnings)
            model = Model(folder, weights)
            family.build(model, config)
            if others := model.root.leave_out(_OTHER_MODALITIES):
                parts = some(dict.fromkeys(canonical(name).partition(".")[0] for name in others))
                warnings.append(f"Only the text model is converted: {len(others)} tensors are left out, of {parts}.")
            problems += weights.all_problems()
            warnings += weights.format.warnings
        except Error as error:
            problems.append(str(error))
    raise_all(folder.label, problems)

    add_pooling(model)
    tensors = {} if vocab_only else model.tensors
    parameters = sum(each.source.rows * each.source.row_length for each in tensors.values())
    about = describe(folder, parameters, override, warnings)
    fit_name(about, tokenizer.strips_like_phi3, warnings)
    identity = {"general.architecture": natural(model.architecture), "general.type": natural("model")}
    metadata = identity | general_keys(about) | model.keys | tokenizer.keys
    taken, is_encoder = model.weights.taken if model.weights else {}, model.architecture == "bert"
    source = SourceModel(folder, family.model_type, content, taken, is_encoder)
    return MappedModel(
        source, model.architecture, about, metadata, tensors, list(dict.fromkeys(warnings + model.warnings))
    )


def open_model(source: PathLike, revision: str | None, base: PathLike | None, remote: bool = False) -> MappedModel:
    """For running it, where tokens with no embedding do not matter."""
    folder = with_base(open_folder(source, revision, remote=remote), base, remote=remote)
    return map_model(folder, Override(), vocab_only=False, pre_tokenizer=None, drop_extra_tokens=True)


def _read_config(folder: Folder) -> dict[str, Any]:
    if not folder.has("config.json"):
        raise Error(f"{folder.label} has no config.json. Give the folder that save_pretrained() wrote.")
    return folder.json("config.json")


def _read_weights(
    folder: Folder, config: dict[str, Any], adapter: Adapter | None, tied: bool, warnings: list[str]
) -> Weights:
    holder = adapter.folder.base if adapter else folder
    source_format = detect_format(holder, config)
    named = config.get("transformers_weights")
    tensors = read_tensors(holder, warnings, named if isinstance(named, str) else None)
    if adapter:
        return Weights(folder.label, adapter.over(tensors, tied=tied), Merging(source_format, adapter))
    return Weights(folder.label, tensors, source_format)


def draft_of(model: MappedModel, wishes: Wishes) -> Draft:
    warnings, metadata = list(model.warnings), dict(model.metadata)
    tensors, weights = default_types(model.architecture, model.tensors, wishes, warnings)
    kind = commonest_type(it for it in tensors if it.type.is_quantized) or commonest_type(
        it for it in tensors if it.name in weights
    )
    if kind and kind.file_type is not None:
        metadata[FILE_TYPE_KEY] = natural(kind.file_type)
    metadata[QUANTIZATION_VERSION_KEY] = natural(QUANTIZATION_VERSION)
    write_tags(
        metadata,
        {it.name: False for it in tensors if it.type.is_fp4 and it.source.packing and not it.source.packing.a4},
    )
    return Draft(metadata, tensors, weights, warnings)
