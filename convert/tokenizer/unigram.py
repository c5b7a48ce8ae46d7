"""Unigram, as XLM-RoBERTa has it."""

import base64
from typing import Annotated

from pydantic import Field

from gguf_tools.common.errors import Error
from gguf_tools.container.values import Kind, Value, array
from gguf_tools.storage.documents import Document, validated

from .files import Pipeline, Step, adds_space, known_steps
from .vocabulary import TokenType, Vocabulary


class _Pieces(Document):
    vocab: list[tuple[str, Annotated[float, Field(gt=-1e30, lt=1e30)]]]


def read_unigram(pipeline: Pipeline) -> Vocabulary:
    steps = known_steps(
        pipeline, lambda step: step.type in ("Precompiled", "Metaspace", "Strip") or _joins_spaces(step)
    )
    pieces, unknown = validated(_Pieces, {"vocab": pipeline.model.vocab}, "tokenizer.json").vocab, pipeline.model.unk_id
    if unknown is None or unknown >= len(pieces) or pipeline.model.byte_fallback:
        raise Error("llama.cpp's Unigram needs an unk_id, and has no byte fallback. Check tokenizer.json.")
    try:
        charsmap = base64.b64decode(
            next((step.precompiled_charsmap for step in steps if step.precompiled_charsmap), "")
        )
    except ValueError as error:
        raise Error("tokenizer.json's precompiled_charsmap is not base64. Download or save it again.") from error
    return Vocabulary(
        {text: at for at, (text, _) in enumerate(pieces)},
        unigram_keys(adds_space(steps), any(map(_joins_spaces, steps)), charsmap),
        {unknown: TokenType.UNKNOWN},
        scores=dict(enumerate(score for _, score in pieces)),
        roles={"unk": pieces[unknown][0]},
    )


def unigram_keys(has_prefix: bool, joins_spaces: bool, charsmap: bytes) -> dict[str, bool | int | str | Value]:
    rules = {"precompiled_charsmap": array(Kind.UINT8, charsmap)} if charsmap else {}
    return {"model": "t5", "add_space_prefix": has_prefix, "remove_extra_whitespaces": joins_spaces, **rules}


def _joins_spaces(step: Step) -> bool:
    return step.type == "WhitespaceSplit" or (step.type == "Replace" and step.pattern == {"Regex": " {2,}"})
