"""sentence-transformers' `do_lower_case`, which puts each text in lower case before the tokenizer sees it."""

import re
import sys

from gguf import Keys

from gguf_tools.common.diagnostics import Diagnostic, major_difference
from gguf_tools.common.errors import Error
from gguf_tools.container.values import Kind, Value, array

from ..checkpoint.folder import Folder
from . import codes
from .vocabulary import Algorithm, Vocabulary
from .wordpiece import LOWERCASE_KEY

# Early releases named the file after the model's type.
_KINDS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


def embedder_lowers(folder: Folder) -> bool:
    """Whether the folder is a sentence-transformers model with `do_lower_case`."""
    if not folder.has("modules.json"):
        return False
    name = next(filter(folder.has, (f"sentence_{kind}_config.json" for kind in _KINDS)), None)
    return bool(name and folder.json(name).get("do_lower_case"))


def lower_input(vocabulary: Vocabulary, warnings: list[Diagnostic]) -> None:
    """Make llama.cpp put each text in lower case, and leave its accents. With BPE it cannot."""
    keys = vocabulary.keys
    if vocabulary.algorithm is Algorithm.WORDPIECE:
        keys[LOWERCASE_KEY] = True
    elif vocabulary.algorithm is Algorithm.UNIGRAM:
        given = keys.get(Keys.Tokenizer.PRECOMPILED_CHARSMAP)
        charsmap = bytes(given.decode()) if isinstance(given, Value) else b""
        keys[Keys.Tokenizer.PRECOMPILED_CHARSMAP] = array(Kind.UINT8, _lowering_first(charsmap))
    else:
        capitals = sum(1 for text in vocabulary.ids if re.search("[A-Z]", text))
        text = (
            "With do_lower_case the source puts each text in lower case, and llama.cpp cannot for this kind of "
            f"tokenizer: a text with capitals gets other tokens, of which there are {capitals} among "
            f"{len(vocabulary.ids)}. Put texts in lower case yourself."
        )
        warnings.append(major_difference(codes.LOWER_CASE, "do_lower_case", text))


def _lowering_first(charsmap: bytes) -> bytes:
    """SentencePiece's compiled rules, changed to what they give for the text in lower case."""
    from sentencepiece import SentencePieceNormalizer
    from sentencepiece.sentencepiece_model_pb2 import NormalizerSpec

    rules = {capital: _lower(capital) for capital in map(chr, range(sys.maxunicode + 1)) if capital != capital.lower()}
    if charsmap:
        plain = {"add_dummy_prefix": False, "escape_whitespaces": False, "remove_extra_whitespaces": False}
        spec = NormalizerSpec(precompiled_charsmap=charsmap, **plain)
        try:
            given = SentencePieceNormalizer(normalizer_spec=spec)
            rules = {text: given.normalize(_lower(text)) for text in (*dict(given.decompile()), *rules)}
        except (RuntimeError, ValueError, OSError) as error:
            raise Error("The tokenizer's precompiled_charsmap is damaged. Download or save it again.") from error
    compiled = SentencePieceNormalizer(norm_map=list(rules.items())).serialized_normalizer_spec()
    return bytes(NormalizerSpec.FromString(compiled).precompiled_charsmap)


def _lower(text: str) -> str:
    return "".join(map(str.lower, text))  # as the `tokenizers` library, which knows no final sigma
