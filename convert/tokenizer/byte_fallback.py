"""SentencePiece's BPE as tokenizer.json holds it: Llama 2, Mistral, Phi-3, Gemma."""

from gguf_tools.common.errors import Error
from gguf_tools.container.values import Kind, array

from .byte_level import merge_lines
from .files import Pipeline, Step, adds_space, known_steps, token_ids
from .vocabulary import TokenType, Vocabulary, spaces_in_added

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def read_byte_fallback(pipeline: Pipeline) -> Vocabulary:
    has_prefix = adds_space(known_steps(pipeline, _only_marks_spaces))
    ids = token_ids(pipeline.model.vocab, "tokenizer.json's vocabulary")
    if lacking := [
        text for byte, text in enumerate(_BYTES) if text not in ids and (byte > 127 or chr(byte) not in ids)
    ]:
        raise Error(f"The tokenizer falls back to bytes, but has no {lacking[0]}. Download or save it again.")
    merges = merge_lines(pipeline.model.merges, ids)
    types = {ids[text]: TokenType.BYTE for text in _BYTES if text in ids}
    vocabulary = Vocabulary(ids, {"model": "llama", "add_space_prefix": has_prefix}, types, spell=spaces_in_added)
    if pipeline.model.unk_token in ids:
        vocabulary.roles["unk"] = pipeline.model.unk_token
        types[ids[pipeline.model.unk_token]] = TokenType.UNKNOWN
    if {"<turn|>", "<bos>"} <= ids.keys() and not has_prefix:  # Gemma 4's merges have an order that no scores give
        vocabulary.keys |= {"model": "gemma4", "merges": array(Kind.STRING, merges)}
        vocabulary.roles["bos"] = "<bos>"  # the runtime always adds it, and aborts if it has none
    else:  # the runtime joins the pair whose result scores highest
        ranked = reversed(list(enumerate(merges)))
        vocabulary.scores = {ids[line.replace(" ", "")]: -float(rank) for rank, line in ranked}
    return vocabulary


def _only_marks_spaces(step: Step) -> bool:
    # Splitting at spaces does nothing once they are all replaced.
    return step.type in ("Prepend", "Metaspace") or (
        step.type in ("Replace", "Split") and step.pattern == {"String": " "}
    )
