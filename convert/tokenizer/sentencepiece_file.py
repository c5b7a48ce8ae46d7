"""SentencePiece's own model file, for a folder with no tokenizer.json."""

import math
from typing import Any

from gguf_tools.common.errors import Error
from gguf_tools.storage.documents import read_bytes

from .files import TokenizerFiles
from .unigram import unigram_keys
from .vocabulary import TokenType, Vocabulary, spaces_in_added

NAMES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_UNIGRAM, _BPE = 1, 2


def read(files: TokenizerFiles, name: str) -> Vocabulary:
    model = _parsed(read_bytes(files.folder.file(name)), name)
    trainer, rules = model.trainer_spec, model.normalizer_spec
    pieces = [(piece.piece, piece.score, TokenType(piece.type)) for piece in model.pieces]
    places = {"unk": trainer.unk_id, "bos": trainer.bos_id, "eos": trainer.eos_id}
    roles = {role: pieces[at][0] for role, at in places.items() if 0 <= at < len(pieces)}
    has_prefix = rules.add_dummy_prefix if files.config.add_prefix_space is None else files.config.add_prefix_space
    wrapped_in: tuple[str, ...]
    if (
        trainer.model_type == _BPE
        and trainer.byte_fallback
        and not (rules.precompiled_charsmap or rules.remove_extra_whitespaces)
    ):
        keys, wrapped_in = {"model": "llama", "add_space_prefix": has_prefix}, ("bos",)
    elif trainer.model_type == _UNIGRAM and not trainer.byte_fallback:
        keys, wrapped_in = (
            unigram_keys(has_prefix, rules.remove_extra_whitespaces, rules.precompiled_charsmap),
            ("eos",),
        )
        if name == "sentencepiece.bpe.model":  # XLM-RoBERTa numbers its first tokens as fairseq did
            control = [(text, 0.0, TokenType.CONTROL) for text in ("<s>", "<pad>", "</s>", "<mask>")]
            pieces, wrapped_in = [*control[:3], pieces[0], *pieces[3:], control[3]], ("bos", "eos")
    else:
        raise Error(
            f"{name} is of no kind that llama.cpp has: BPE with byte fallback and no normalization, or Unigram with no "
            "byte fallback. Check that it is the model's own."
        )
    return Vocabulary(
        {text: at for at, (text, _, _) in enumerate(pieces)},
        keys,
        {at: kind for at, (_, _, kind) in enumerate(pieces) if kind != TokenType.NORMAL},
        scores={at: score for at, (_, score, _) in enumerate(pieces)},
        roles=roles,
        wrapped_in=wrapped_in,
        spell=spaces_in_added,
    )


def _parsed(data: bytes, name: str) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    damaged = Error(f"{name} is damaged, or is no SentencePiece model. Download it again, or add tokenizer.json.")
    try:
        model = ModelProto.FromString(data)
    except Exception as error:
        raise damaged from error
    is_sound = all(isinstance(piece.piece, str) and math.isfinite(piece.score) for piece in model.pieces)
    if not (model.pieces and is_sound and model.HasField("trainer_spec") and model.HasField("normalizer_spec")):
        raise damaged
    return model
