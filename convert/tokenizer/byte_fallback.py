"""SentencePiece's BPE as tokenizer.json holds it: Llama 2, Mistral, Phi-3, Gemma."""

from gguf import Keys, TokenType

from gguf_tools.common.errors import Error
from gguf_tools.container.values import Kind, array

from .byte_level import merge_lines
from .files import Pipeline, Step, adds_space, known_steps, token_ids
from .vocabulary import Algorithm, Role, Vocabulary, spaces_in_added

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def read_byte_fallback(pipeline: Pipeline) -> Vocabulary:
    """The vocabulary of a byte-fallback pipeline. Raises `Error` if a byte has no token, or a step is unknown."""
    steps = known_steps(pipeline, _only_marks_spaces)
    has_prefix = adds_space(steps)
    ids = token_ids(pipeline.model.vocab, "tokenizer.json's vocabulary")
    for byte, text in enumerate(_BYTES):
        is_own_token = byte < 128 and chr(byte) in ids  # an ASCII character then needs no byte token
        if text not in ids and not is_own_token:
            raise Error(f"The tokenizer falls back to bytes, but has no {text}. Download or save it again.")
    merges = merge_lines(pipeline.model.merges, ids)
    types = {ids[text]: TokenType.BYTE for text in _BYTES if text in ids}
    vocabulary = Vocabulary(
        Algorithm.SENTENCEPIECE_BPE, ids, {Keys.Tokenizer.ADD_PREFIX: has_prefix}, types, spell=spaces_in_added
    )
    if pipeline.model.unk_token in ids:
        vocabulary.roles[Role.UNK] = pipeline.model.unk_token
        types[ids[pipeline.model.unk_token]] = TokenType.UNKNOWN
    if {"<turn|>", "<bos>"} <= ids.keys() and not has_prefix:  # Gemma 4's merges have an order that no scores give
        vocabulary.algorithm = Algorithm.GEMMA4_BPE
        vocabulary.keys[Keys.Tokenizer.MERGES] = array(Kind.STRING, merges)
        vocabulary.roles[Role.BOS] = "<bos>"  # the runtime always adds it, and aborts if it has none
    elif _splits_as_mmbert(pipeline, steps):
        vocabulary.algorithm = Algorithm.BYTE_LEVEL_BPE  # under this name it falls back to byte tokens too
        vocabulary.keys = {Keys.Tokenizer.PRE: "mmbert", Keys.Tokenizer.MERGES: array(Kind.STRING, merges)}
    else:  # the runtime joins the pair whose result scores highest
        ranked = reversed(list(enumerate(merges)))  # so that a token's earliest merge gives its score
        vocabulary.scores = {ids[line.replace(" ", "")]: -float(rank) for rank, line in ranked}
    return vocabulary


def _splits_as_mmbert(pipeline: Pipeline, steps: list[Step]) -> bool:
    """Whether each space begins a word, and each line gets a space in front, since a line end is an added token."""
    splits = any(step.type == "Metaspace" and step.split and step.prepend_scheme == "always" for step in steps)
    return splits and any(token.content == "\n" for token in pipeline.added_tokens)


def _only_marks_spaces(step: Step) -> bool:
    if step.type in ("Replace", "Split"):  # splitting at spaces does nothing once they are all replaced
        return step.pattern == {"String": " "}
    return step.type in ("Prepend", "Metaspace")
