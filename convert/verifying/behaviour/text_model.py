"""Choose the checks for a text model's file, and run them in each runtime."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from gguf import Keys

from gguf_tools.common.arrays import Floats
from gguf_tools.container.parts import GgufModel
from gguf_tools.container.values import Metadata
from gguf_tools.runtimes.architectures import hyperparameter
from gguf_tools.runtimes.chat_templates import is_template_key
from gguf_tools.runtimes.installed import Runtime

from ...child_process import in_child
from ...templates.chat_template import has_chat_template
from ...text.chunks import AddedTokens, context_length
from .. import llama
from ..differences import Mismatch, is_accepted
from ..limit import usual_limit
from ..reference import SourceReference
from ..runtime_verdicts import Observed
from ..vocabulary import AWKWARD_TEXTS, Expected, text_of
from .chats import Prompts
from .drafting import add_drafting
from .embeddings import Outputs, pooled
from .inputs import DOCUMENTS
from .pieces import Pieces
from .probabilities import SamplePrefix, check_probabilities, prefix_lengths
from .prompts import check_prompts
from .session import Setup
from .stopping import stopping_of
from .tokens import check_tokens
from .trial import Checklist, observe


@dataclass(frozen=True)
class Verified:
    """A file, and what our own llama.cpp has made of it."""

    model: GgufModel
    run: llama.Run
    divergences: Floats | None  # at each token; None for an encoder
    most: float  # if it is over its limit, that limit: a broken file's divergence excuses no runtime
    differences: Sequence[Mismatch]  # from the source


def observe_text_model(
    file: Verified, reference: SourceReference, expected: Expected, runtimes: Sequence[Runtime], accept: Sequence[str]
) -> list[Observed]:
    """Raises `RuntimeFailure` if our own llama.cpp fails on the file after all."""
    metadata, chunk = file.model.metadata, reference.chunks[0]
    embeds = reference.output != "logits" or bool(hyperparameter(metadata, "pooling_type"))
    awkward = (*AWKWARD_TEXTS, *([] if embeds else expected.chats))
    source = {text: expected.tokens[text] for text in awkward if text and text in expected.tokens}
    source = {text: tokens for text, tokens in source.items() if 0 < len(tokens) < context_length(metadata)}
    prefixes = [] if embeds else [chunk[:length] for length in prefix_lengths(len(chunk))]
    spelling = in_child(partial(llama.spell, file.run.path, ["", "a", *source, *DOCUMENTS], prefixes))
    pieces, added = Pieces(spelling.pieces), AddedTokens.of(spelling.tokens.__getitem__)

    causes = [name for each in file.differences if each.is_of_tokens for name in each.names]
    checks: Checklist = {"tokens": partial(check_tokens, source, spelling.tokens, added, causes)}
    if embeds:
        checks = {**checks, **_of_embedder(file, reference, spelling)}
    else:
        bos = text_of(metadata, Keys.Tokenizer.BOS_ID)
        bos = bos if pieces.text(added.opening[:1]) == bos else ""
        starts = _prefixes(file, reference, prefixes, spelling.texts)
        checks = {
            **checks,
            "probabilities": partial(check_probabilities, starts, usual_limit(file.model, 0), pieces),
            **_of_chats(_chat_keys(metadata, reference.original.metadata, accept), bos),
            "stop": stopping_of(reference, expected.stops, pieces, bos).check,
        }

    setup = Setup(file.model, file.run.threads, pieces, embeds, reference.output == "scores", adapter=file.run.adapter)
    observations = [observe(runtime, setup, checks) for runtime in runtimes]
    if hyperparameter(metadata, "nextn_predict_layers") and not embeds:
        for observed, runtime in zip(observations, runtimes, strict=True):
            add_drafting(observed, runtime, setup)
    return observations


def _prefixes(
    file: Verified, reference: SourceReference, prefixes: list[list[int]], texts: list[str | None]
) -> list[SamplePrefix]:
    assert file.divergences is not None
    rows, verified = np.load(reference.outputs[0], mmap_mode="r"), file.divergences
    if hyperparameter(file.model.metadata, "decoder_start_token_id") is not None:
        return [SamplePrefix(reference.chunks[0], None, np.array(rows[0]), float(verified[0]))]  # it has read all of it
    return [
        SamplePrefix(tokens, text, np.array(rows[len(tokens) - 1]), min(float(verified[len(tokens) - 1]), file.most))
        for tokens, text in zip(prefixes, texts, strict=True)
    ]


def _chat_keys(metadata: Metadata, original: Metadata, accept: Sequence[str]) -> Metadata:
    """The source's, but for a template or a special token that was changed on purpose."""
    keys = [key for key in {*metadata, *original} if is_template_key(key) or key.endswith("_token_id")]
    chosen = [key for key in keys if is_accepted(Mismatch((key,), ""), accept)]
    if not has_chat_template(original):
        chosen += filter(is_template_key, keys)
    if Keys.Tokenizer.CHAT_TEMPLATE in chosen:
        chosen += filter(is_template_key, keys)
    kept = {key: value for key, value in original.items() if key not in chosen}
    return kept | {key: metadata[key] for key in chosen if key in metadata}


def _of_chats(metadata: Metadata, bos: str) -> Checklist:
    if not has_chat_template(metadata):
        return {}
    prompts = Prompts(metadata)
    return {name: partial(check_prompts, prompts, name, cases, bos) for name, cases in prompts.cases().items()}


def _of_embedder(file: Verified, reference: SourceReference, spelling: llama.Spelling) -> Checklist:
    """Texts whose tokens differ in every llama.cpp are left to the check of tokens.

    A source with a head gives no states, so there our own llama.cpp, which has matched its logits, stands for it.
    """
    ranks = reference.output == "scores"
    inputs = {text: each.tokens for text, each in reference.further.items()}
    if reference.output == "logits":
        inputs = {text: tokens for text, tokens in spelling.tokens.items() if text and tokens}
    elif not ranks:
        inputs = {text: tokens for text, tokens in inputs.items() if tokens == spelling.tokens.get(text)}
    run = replace(file.run, chunks=list(inputs.values()), is_encoder=True)
    found = in_child(partial(llama.last_outputs, run, ranks=ranks)) if inputs else []
    verified = dict(zip(inputs, found, strict=True))
    source = verified if reference.output == "logits" else {text: reference.further[text].output for text in inputs}
    if not ranks:  # the exact checks hold the file's pooling to the source's, if that has one
        pooling = hyperparameter(file.model.metadata, "pooling_type")
        source, verified = ({text: pooled(rows, pooling) for text, rows in it.items()} for it in (source, verified))
    declared = [each for each in file.differences if each.is_declared]
    outputs = Outputs(source, verified, math.sqrt(usual_limit(file.model, 0)), math.sqrt(file.most), declared)
    return {"ranking": outputs.check_ranking} if ranks else {"embedding": outputs.check_embeddings}
