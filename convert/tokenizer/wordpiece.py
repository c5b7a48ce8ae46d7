"""WordPiece, as BERT has it."""

from gguf import TokenType

from gguf_tools.common.errors import Error

from .files import Pipeline, known_steps, token_ids
from .vocabulary import Algorithm, Role, Vocabulary

# The gguf package has no names for these.
_LOWERCASE_KEY = "tokenizer.ggml.normalizer.lowercase"
_STRIP_ACCENTS_KEY = "tokenizer.ggml.normalizer.strip_accents"
_USUAL_TOKENS = {Role.UNK: "[UNK]", Role.CLS: "[CLS]", Role.SEP: "[SEP]", Role.PAD: "[PAD]", Role.MASK: "[MASK]"}


def read_wordpiece(pipeline: Pipeline) -> Vocabulary:
    """The vocabulary of a WordPiece pipeline. Raises `Error` if its steps or its prefix are not BERT's."""
    steps = known_steps(pipeline, lambda step: step.type in ("BertNormalizer", "BertPreTokenizer"))
    if pipeline.model.continuing_subword_prefix not in (None, "##"):
        raise Error("The WordPiece tokenizer does not mark the later parts of a word with ##. Check tokenizer.json.")
    normalizer = next((step for step in steps if step.type == "BertNormalizer"), None)
    lowers = bool(normalizer and normalizer.lowercase)
    strips = lowers if normalizer is None or normalizer.strip_accents is None else normalizer.strip_accents
    ids = token_ids(pipeline.model.vocab, "The WordPiece vocabulary")
    return Vocabulary(
        Algorithm.WORDPIECE,
        ids,
        {_LOWERCASE_KEY: lowers, _STRIP_ACCENTS_KEY: strips},
        roles={role: text for role, text in _USUAL_TOKENS.items() if text in ids},
        wrapped_in=(Role.CLS, Role.SEP),
        spell=_mark_word_starts,
    )


def _mark_word_starts(text: str, kind: TokenType) -> str:
    """llama.cpp marks the first part of a word, where WordPiece marks the others."""
    if kind != TokenType.NORMAL:
        return text
    return text[2:] if text.startswith("##") and len(text) > 2 else f"▁{text}"
