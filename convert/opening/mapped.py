"""The text model of a checkpoint under llama.cpp's names, before any type is chosen."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gguf

from gguf_tools.common.diagnostics import Diagnostic, Severity, note
from gguf_tools.common.errors import Error, raise_all, some
from gguf_tools.container.values import Metadata
from gguf_tools.options import PathLike
from gguf_tools.runtimes.architectures import architecture_named

from ..checkpoint.folder import Folder
from ..checkpoint.names import canonical, mtp_prefixes
from ..mapping.blocks import mtp
from ..mapping.blocks.attention import leave_out_kv_cache_scales
from ..mapping.blocks.classifier import separator_keys
from ..mapping.blocks.dense_modules import add_dense_modules
from ..mapping.blocks.embedder_prompts import prompt_differences
from ..mapping.blocks.pooling import add_pooling
from ..mapping.blocks.qwen_reranker import add_yes_no_head
from ..mapping.builder import Feed, Mapped, Model, Scores
from ..mapping.draft_models import TargetModel
from ..mapping.feeds import sure_feeds
from ..mapping.hadamard import Folded, add_hadamard
from ..mapping.headless import allow_missing_head, is_bare_class
from ..mapping.in_transformers import InTransformers
from ..mapping.text_config import towers_of
from ..mapping.weights import Taken, Weights
from ..options import LayoutOptions, MappingOptions, SourceOptions
from ..projectors import kind_of
from ..tokenizer import Tokenizer
from .description import describe, fit_name, general_keys, identity_keys, read_override
from .loading import Checkpoint, load
from .parts import keep_part, require_mtp_support

_OTHER_MODALITIES = r"((vision|audio)_(tower|model)|visual|(multi_modal|mm)_projector|embed_(vision|audio))\."


@dataclass(frozen=True)
class SourceModel:
    """A checkpoint under its own names, with every weight decoded. This is what the layer runner runs."""

    folder: Folder
    model_type: str
    config: dict[str, Any]
    taken: Mapping[str, Taken]
    is_encoder: bool  # it gives states, not logits; so does a decoder with no head
    in_transformers: InTransformers
    stated_type: str | None = None  # the config's own model type, if --architecture overrules it
    is_headless: bool = False
    scores: Scores | None = None
    folded: Folded | None = None  # the weights that are stored with a Hadamard rotation


@dataclass(frozen=True)
class MappedModel:
    """The keys and the tensors that llama.cpp expects, and the source that they were made from."""

    source: SourceModel
    architecture: str
    about: gguf.Metadata
    metadata: Metadata
    tensors: dict[str, Mapped]
    warnings: list[Diagnostic]
    feeds: tuple[Feed, ...] = ()  # which norm or matmul feeds which, wherever that is sure


def map_model(
    checkpoint: Checkpoint,
    options: MappingOptions,
    layout: LayoutOptions | None = None,
    *,
    mentions_towers: bool = True,
) -> MappedModel:
    """Map the config, the tokenizer and the weights. Raises one `Error` that lists all that is wrong with them.

    `layout` may ask for a part of the model, such as its MTP head. With `mentions_towers`, a warning tells of any
    vision or audio tower, which is left out.
    """
    layout = layout or LayoutOptions()
    folder, warnings = checkpoint.folder, checkpoint.warnings
    override = read_override(options.metadata, options.model_name)
    model = built_model(checkpoint)  # so that a config is refused before weights are downloaded
    if layout.mtp:
        require_mtp_support(model)

    problems: list[str] = []
    tokenizer = Tokenizer({}, strips_like_phi3=False)
    of_tokenizer: list[Diagnostic] = []
    try:
        if not layout.ple_only:
            tokenizer = checkpoint.tokenizer(options, of_tokenizer)
    except Error as error:
        problems.append(str(error))
    # Finding more problems is not worth a download.
    if not options.vocab_only and (folder.is_local or not problems):
        try:
            model = _with_weights(checkpoint, layout, problems)
        except Error as error:
            problems.append(str(error))
    raise_all(folder.label, problems)
    if model.left_out and mentions_towers:
        warnings.append(_towers_warning(checkpoint, model.left_out))
    ranking_keys = separator_keys(model, tokenizer.keys) | add_yes_no_head(model, tokenizer.keys)
    add_pooling(model)
    add_dense_modules(model)
    model.warnings += prompt_differences(model, tokenizer.keys | ranking_keys)
    keep_part(model, layout)
    folded = add_hadamard(model, checkpoint.weights_folder, has_adapter=checkpoint.adapter is not None)

    tensors = {} if options.vocab_only else model.tensors
    parameters = sum(mapped.source.rows * mapped.source.row_length for mapped in tensors.values())
    about = describe(folder, parameters, override, warnings)
    fit_name(about, tokenizer.strips_like_phi3, warnings)
    identity = identity_keys(model.architecture, "model")
    metadata = identity | general_keys(about) | model.keys | tokenizer.keys | model.tokenizer_keys | ranking_keys
    source = SourceModel(
        folder,
        checkpoint.family.model_type,
        checkpoint.text_config,
        model.weights.taken if model.weights else {},
        architecture_named(model.architecture).is_encoder or model.is_headless,
        checkpoint.config.in_transformers,
        stated_type=checkpoint.stated_type,
        is_headless=model.is_headless,
        scores=model.scores,
        folded=folded,
    )
    # A plugin's family may give plain sentences.
    warnings = warnings + [
        note("plugin", model.architecture, it) if isinstance(it, str) else it for it in model.warnings
    ]
    if options.vocab_only:  # such a file computes nothing
        warnings = [each for each in warnings if each.severity != Severity.MAJOR]
    distinct_warnings = list(dict.fromkeys(of_tokenizer + warnings))
    # A rotation mixes the columns, and a draft model's weights also read its target's states.
    feeds = sure_feeds(model) if tensors and not (folded or checkpoint.is_draft_model) else ()
    return MappedModel(source, model.architecture, about, metadata, tensors, distinct_warnings, feeds)


def open_model(
    source: PathLike | Folder, options: SourceOptions | None = None, pre_tokenizer: str | None = None
) -> MappedModel:
    """Load and map a model in order to run it, where tokens with no embedding do not matter."""
    checkpoint = load(source, options or SourceOptions())
    if checkpoint.is_draft_model:
        raise Error(
            f"{checkpoint.folder.label} is a draft model, which does not run by itself. Check its file with gguf-check."
        )
    return map_model(checkpoint, MappingOptions(drop_extra_tokens=True, pre_tokenizer=pre_tokenizer))


def image_differences(checkpoint: Checkpoint) -> list[Diagnostic]:
    """How the text model's file would differ from its source on images. No weight is read."""
    return built_model(checkpoint).image_differences


def other_parts(checkpoint: Checkpoint) -> str:
    """A pattern for the start of the canonical names of the tensors that are no part of the text model."""
    patterns = (_OTHER_MODALITIES, towers_of(checkpoint.whole_config), checkpoint.config.other_parts)
    return "|".join(filter(None, patterns))


def built_model(
    checkpoint: Checkpoint, weights: Weights | None = None, *, skips_mtp: bool = False, is_mtp_head: bool = False
) -> Model:
    """Run the family's function, on the config alone if there are no `weights`. Raises `Error` if it refuses."""
    model = Model(checkpoint.folder, weights, skips_mtp=skips_mtp)
    model.is_mtp_head = is_mtp_head
    classes = checkpoint.text_config.get("architectures") or [""]
    model.saved_class = classes[0]
    model.is_bare = is_bare_class(model.saved_class, checkpoint.family)
    model.target = _as_target(checkpoint.target) if checkpoint.target else None
    checkpoint.family.build(model, checkpoint.config)
    return model


def _as_target(checkpoint: Checkpoint) -> TargetModel:
    model = built_model(checkpoint)
    keys = {key.removeprefix(f"{model.architecture}."): value.decode() for key, value in model.keys.items()}
    has_mrope = "rope.dimension_sections" in keys
    vocab_size = checkpoint.config.vocab_size
    return TargetModel(model.architecture, keys["block_count"], keys["embedding_length"], vocab_size, has_mrope)


def _with_weights(checkpoint: Checkpoint, layout: LayoutOptions, problems: list[str]) -> Model:
    """Map every weight, and add to `problems` those that are missing, wrong or left over."""
    weights = checkpoint.weights
    model, faults = _mapped(checkpoint, weights, skips_mtp=layout.no_mtp, is_mtp_head=layout.mtp)
    is_mtp_optional = not (layout.mtp or layout.no_mtp)
    if faults and is_mtp_optional and any(weights.has(prefix) for prefix in mtp_prefixes(weights.tensors)):
        # transformers never loads MTP layers, so tools that prune or quantize a model often leave them unfit for it.
        fault = faults[0]
        weights = checkpoint.open_weights()
        model, faults = _mapped(checkpoint, weights, skips_mtp=True)
        mtp.note_left_out(model, f"they do not fit the model. {fault:.400}")
    problems += faults
    checkpoint.warnings.extend(weights.format.warnings)
    return model


def _mapped(
    checkpoint: Checkpoint, weights: Weights, *, skips_mtp: bool, is_mtp_head: bool = False
) -> tuple[Model, list[str]]:
    model = built_model(checkpoint, weights, skips_mtp=skips_mtp, is_mtp_head=is_mtp_head)
    allow_missing_head(model, weights)
    if skips_mtp:
        weights.drop("|".join(map(re.escape, mtp_prefixes(weights.tensors))))
    model.left_out = model.root.leave_out(other_parts(checkpoint))
    leave_out_kv_cache_scales(model)
    return model, weights.all_problems()


def _towers_warning(checkpoint: Checkpoint, left_out: list[str]) -> Diagnostic:
    parts = some(dict.fromkeys(canonical(name).partition(".")[0] for name in left_out))
    warning = f"Only the text model is converted: {len(left_out)} tensors are left out, of {parts}."
    if kind_of(checkpoint.whole_config):
        warning += " The model sees or hears only with its projector: add --with-mmproj, or write that with --mmproj."
    return note("towers-left-out", parts, warning)
