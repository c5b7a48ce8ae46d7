"""Byte-level BPE, as GPT-2, Llama 3 and Qwen have it."""

from gguf import Keys

from gguf_tools.common.errors import Error
from gguf_tools.container.values import Kind, array

from .files import Pipeline, flattened, token_ids
from .recognition import recognise_pre_tokenizer
from .vocabulary import Algorithm, Vocabulary


def read_byte_level(pipeline: Pipeline, pre_tokenizer: str | None) -> Vocabulary:
    """The vocabulary of a byte-level BPE pipeline.

    Raises `Error` if llama.cpp lacks its normalizer or its pre-tokenizer, unless `pre_tokenizer` names one to use.
    """
    model, steps = pipeline.model, flattened(pipeline.pre_tokenizer)
    ids = token_ids(model.vocab, "tokenizer.json's vocabulary")
    normalizers = [step.type for step in flattened(pipeline.normalizer)]
    if pre_tokenizer is None:
        pre_tokenizer = recognise_pre_tokenizer(steps, model.ignore_merges).name
        if set(normalizers) - {"NFC"}:  # llama.cpp skips NFC, which nearly all text already is in
            raise Error(
                f"The tokenizer's normalizer ({', '.join(normalizers)[:200]}) is one that llama.cpp lacks for BPE. "
                f"To go without it, pass --pre-tokenizer {pre_tokenizer}."
            )
    return byte_level_vocabulary(ids, merge_lines(model.merges, ids), pre_tokenizer)


def byte_level_vocabulary(ids: dict[str, int], merges: list[str], pre_tokenizer: str) -> Vocabulary:
    """A vocabulary from its tokens, its merges as "left right", and the name of llama.cpp's pre-tokenizer."""
    return Vocabulary(
        Algorithm.BYTE_LEVEL_BPE,
        ids,
        {Keys.Tokenizer.PRE: pre_tokenizer, Keys.Tokenizer.MERGES: array(Kind.STRING, merges)},
    )


def merge_lines(merges: object, ids: dict[str, int]) -> list[str]:
    """Each merge as "a b", whether stored so or as ["a", "b"]. Raises `Error` unless a, b and ab are all tokens."""
    if not isinstance(merges, list):
        raise Error("tokenizer.json has no list of merges. Download or save it again.")
    lines = []
    for merge in merges:
        try:
            left, right = merge.split(" ") if type(merge) is str else merge
            joined = left + right
            is_sound = left in ids and right in ids and joined in ids and " " not in joined
        except (TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise Error(f"The merge {merge!r:.80} does not join two tokens into a third. Save the tokenizer again.")
        lines.append(f"{left} {right}")
    return lines
