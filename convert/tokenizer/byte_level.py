"""Byte-level BPE, as GPT-2, Llama 3 and Qwen have it."""

from gguf_tools.common.errors import Error
from gguf_tools.container.values import Kind, array

from .files import Pipeline, flattened, token_ids
from .pre_tokenizers import splitter_for
from .vocabulary import Vocabulary


def read_byte_level(pipeline: Pipeline, pre_tokenizer: str | None) -> Vocabulary:
    model, steps = pipeline.model, flattened(pipeline.pre_tokenizer)
    ids = token_ids(model.vocab, "tokenizer.json's vocabulary")
    normalizers = [step.type for step in flattened(pipeline.normalizer)]
    if pre_tokenizer is None:
        if set(normalizers) - {"NFC"}:  # llama.cpp skips NFC, which nearly all text already is in
            raise Error(
                f"The tokenizer's normalizer ({', '.join(normalizers)[:200]}) is one that llama.cpp lacks for BPE. "
                "To go without it, name the splitter with --pre-tokenizer NAME."
            )
        pre_tokenizer = splitter_for(steps, model.ignore_merges).name
    merges = array(Kind.STRING, merge_lines(model.merges, ids))
    return Vocabulary(ids, {"model": "gpt2", "pre": pre_tokenizer, "merges": merges})


def merge_lines(merges: object, ids: dict[str, int]) -> list[str]:
    """Merges are stored as "a b" or as ["a", "b"]."""
    if not isinstance(merges, list):
        raise Error("tokenizer.json has no list of merges. Download or save it again.")
    lines = []
    for merge in merges:
        try:
            left, right = merge.split(" ") if type(merge) is str else merge
            is_sound = left in ids and right in ids and left + right in ids and " " not in left + right
        except (TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise Error(f"The merge {merge!r:.80} does not join two tokens into a third. Save the tokenizer again.")
        lines.append(f"{left} {right}")
    return lines
