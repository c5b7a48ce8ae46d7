"""WordPiece, as BERT has it."""

from gguf_tools.common.errors import Error

from .files import Pipeline, known_steps, token_ids
from .vocabulary import TokenType, Vocabulary


def read_wordpiece(pipeline: Pipeline) -> Vocabulary:
    steps = known_steps(pipeline, lambda step: step.type in ("BertNormalizer", "BertPreTokenizer"))
    if pipeline.model.continuing_subword_prefix not in (None, "##"):
        raise Error("The WordPiece tokenizer does not mark the later parts of a word with ##. Check tokenizer.json.")
    normalizer = next((step for step in steps if step.type == "BertNormalizer"), None)
    lowers = bool(normalizer and normalizer.lowercase)
    strips = lowers if normalizer is None or normalizer.strip_accents is None else normalizer.strip_accents
    ids = token_ids(pipeline.model.vocab, "The WordPiece vocabulary")
    return Vocabulary(
        ids,
        {"model": "bert", "normalizer.lowercase": lowers, "normalizer.strip_accents": strips},
        roles={role: text for role in ("unk", "cls", "sep", "pad", "mask") if (text := f"[{role.upper()}]") in ids},
        wrapped_in=("cls", "sep"),
        spell=_mark_word_starts,
    )


def _mark_word_starts(text: str, kind: TokenType) -> str:
    """llama.cpp marks the first part of a word, where WordPiece marks the others."""
    if kind != TokenType.NORMAL:
        return text
    return text[2:] if text.startswith("##") and len(text) > 2 else f"▁{text}"
