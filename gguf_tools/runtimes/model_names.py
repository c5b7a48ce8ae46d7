"""llama.cpp tokenizes some models by their `general.name`."""

import re
from typing import NamedTuple

from ..container.values import Kind, Metadata, encode_text, value_at

NAME_KEY = "general.name"
PHI3_TOKENS = ("</s>", "<unk>", "<s>", "<|endoftext|>")  # it fails to load a Phi-3 that lacks one
_PHI3, _MODERN_BERT = re.compile(r"(?i)(phi)-?(3)"), re.compile(r"(?i)(modern)-(bert)")
# For these it has a rule of its own, and does not look at the name.
_PRE_TOKENIZERS, _ARCHITECTURES = re.compile("jina-v2-(de|es|code)|mmbert"), re.compile("nomic-bert-moe|jina-bert-v3")


class Stripping(NamedTuple):
    """What a name makes llama.cpp strip."""

    after_special_tokens: bool = False  # the spaces after them, as Phi-3 does
    before_mask: bool = False  # the spaces before [MASK], as ModernBERT does


def stripping_of(metadata: Metadata) -> Stripping:
    """What llama.cpp strips because of the name in these keys."""
    name, pre, architecture = (
        str(value_at(metadata, key, "")) for key in (NAME_KEY, "tokenizer.ggml.pre", "general.architecture")
    )
    if "tokenizer.ggml.tokens" not in metadata or _PRE_TOKENIZERS.search(pre) or _ARCHITECTURES.search(architecture):
        return Stripping()
    if _PHI3.search(name):
        return Stripping(after_special_tokens=True)
    return Stripping(before_mask=bool(_MODERN_BERT.search(name)) and has_token(metadata, "[MASK]"))


def lacks_phi3_tokens(metadata: Metadata) -> list[str]:
    """The tokens that llama.cpp asks for because of the name, and does not find."""
    is_phi3 = stripping_of(metadata).after_special_tokens
    return [token for token in PHI3_TOKENS if not has_token(metadata, token)] if is_phi3 else []


def has_token(metadata: Metadata, token: str) -> bool:
    """Whether the vocabulary has it. The search is in the stored bytes, where its length precedes it."""
    tokens = metadata["tokenizer.ggml.tokens"]
    return tokens.is_array_of(Kind.STRING) and encode_text(token) in tokens.payload


def fitted_to_phi3(name: str, *, is_phi3: bool) -> str:
    """The name that is most like this one, and that llama.cpp takes for Phi-3's just if it `is_phi3`."""
    if is_phi3:
        return name if _PHI3.search(name) else f"{name} (Phi-3)".lstrip()
    return _PHI3.sub(r"\1 \2", name)


def fitted_name(name: str, wanted: Stripping) -> str:
    """The name that is most like this one, and makes llama.cpp strip just that."""
    name = fitted_to_phi3(name, is_phi3=wanted.after_special_tokens)
    if wanted.after_special_tokens:
        return name
    if wanted.before_mask:
        return name if _MODERN_BERT.search(name) else f"{name} (Modern-BERT)".lstrip()
    return _MODERN_BERT.sub(r"\1 \2", name)
