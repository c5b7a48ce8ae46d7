"""Which tokens stop generation, and which ones are never generated."""

from collections.abc import Sequence
from typing import Any

from gguf import Keys, TokenType

from gguf_tools.common.diagnostics import Diagnostic, major_difference, note
from gguf_tools.common.errors import some
from gguf_tools.container.values import Kind, array
from gguf_tools.runtimes.known_tokens import STOPS
from gguf_tools.storage.documents import Document, validated

from ..checkpoint.folder import Folder
from . import codes
from .known_texts import FILE_MARKERS, REPOSITORY_MARKERS, never_stops
from .vocabulary import Algorithm, Vocabulary

SUPPRESS_KEY = "tokenizer.ggml.suppress_tokens"  # the gguf package has no name for it
_STOP_KEYS = (Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
# llama.cpp also stops at these markers of fill-in-the-middle. Each key is free if the model has no such marker.
_INFILL_KEYS: dict[str, set[str]] = {
    Keys.Tokenizer.FIM_PAD_ID: set(),  # it is never put into a prompt
    Keys.Tokenizer.FIM_REP_ID: REPOSITORY_MARKERS,
    Keys.Tokenizer.FIM_SEP_ID: FILE_MARKERS,
}


class _Bans(Document):
    suppress_tokens: list[int] | None = None
    bad_words_ids: list[list[int]] | None = None


def add_stops(vocabulary: Vocabulary, eos: int, stops: dict[int, str], warnings: list[Diagnostic]) -> None:
    """Give keys to the stop tokens beside `eos`: first to those that llama.cpp does not know by their text."""
    others = sorted((at for at in stops if at != eos), key=lambda at: stops[at] in STOPS)
    vocabulary.keys |= dict(zip(_STOP_KEYS, others, strict=False))
    without_key = others[len(_STOP_KEYS) :]
    unknown = [at for at in without_key if stops[at] not in STOPS]
    free = [key for key, markers in _INFILL_KEYS.items() if not any(text in vocabulary.ids for text in markers)]
    vocabulary.keys |= dict(zip(free, unknown, strict=False))

    taken_back = never_stops(vocabulary.ids)
    lost = [text for at, text in stops.items() if at in unknown[len(free) :] or text in taken_back]
    if lost:
        text = f"Generation does not stop at {len(lost)} of the model's {len(stops)} stop tokens: {some(lost):.200}."
        warnings.append(major_difference(codes.STOP_TOKENS, lost[0], text))
    elif without_key:
        text = (
            f"The model has {len(stops)} stop tokens. llama.cpp stops at them all, but another runtime may know only "
            "the three in the keys for EOS, EOT and EOM."
        )
        warnings.append(note("many-stop-tokens", stops[without_key[0]], text))


def harmless_stop(vocabulary: Vocabulary, rows: int, warnings: list[Diagnostic]) -> int | None:
    """An EOS for a model that names none: a token that is no text. llama.cpp's own guess may be a comma."""
    if vocabulary.algorithm is Algorithm.WORDPIECE:
        return None  # it makes no guess
    special = [at for at, kind in vocabulary.types.items() if kind in (TokenType.CONTROL, TokenType.UNKNOWN)]
    known = sorted(set(special).intersection(map(vocabulary.ids.get, STOPS)))
    padding = sorted(set(range(rows)).difference(vocabulary.ids.values()))
    eos = next((at for at in (*known, *padding, *special) if at < rows), None)
    if eos is None:
        text = (
            "The model names no end-of-sequence token and has no special token, so llama.cpp will stop at 1 of its "
            f"{len(vocabulary.ids)} ordinary tokens. Setting eos_token_id in config.json avoids that."
        )
        warnings.append(major_difference(codes.STOP_TOKENS, "eos_token_id", text))
    else:
        text = f"The model names no end-of-sequence token, so token {eos}, which is no text, is written as that."
        warnings.append(note("no-eos-token", "eos_token_id", text))
    return eos


def add_suppressed(
    vocabulary: Vocabulary, folder: Folder, config: dict[str, Any], rows: int, stops: Sequence[int]
) -> None:
    """Write the tokens that transformers never samples. `config` is config.json."""
    name = "generation_config.json" if folder.has("generation_config.json") else "config.json"
    bans = validated(_Bans, config if name == "config.json" else folder.json(name), name)
    words = [word[0] for word in bans.bad_words_ids or [] if len(word) == 1 and word[0] not in stops]
    if banned := [at for at in dict.fromkeys([*(bans.suppress_tokens or []), *words]) if 0 <= at < rows]:
        vocabulary.keys[SUPPRESS_KEY] = array(Kind.INT32, banned)
