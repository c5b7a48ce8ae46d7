"""Derive Ollama's settings from a file's metadata."""

from dataclasses import dataclass, field
from typing import Any

from gguf import Keys, TokenType

from ..container.values import Metadata, value_at
from ..runtimes.architectures import architecture_name, architecture_of, hyperparameter
from ..runtimes.chat_templates import TEMPLATE_KEY
from ..workers.limited import ChildFailure
from .parameters import sampling_parameters, unmatched_sampling
from .source import SourceTemplate
from .template import Derived, derive

_KEYS = Keys.Tokenizer
_SPECIAL_TOKENS = {"bos_token": _KEYS.BOS_ID, "eos_token": _KEYS.EOS_ID, "pad_token": _KEYS.PAD_ID}
_ENDS = (_KEYS.EOS_ID, _KEYS.EOT_ID, _KEYS.EOM_ID)
# If the file does not say, llama.cpp adds a BOS for SentencePiece and for these pre-tokenizers.
_ADD_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2", "tekken", "pixtral", "chameleon")
_HARMONY_ARCHITECTURES = ("gpt-oss", "gptoss")  # Ollama takes that parser for them by itself
_OWN_RENDERERS = ("gemma4", "laguna", "nemotron_h", "nemotron_h_moe", "nemotron_h_omni")


@dataclass(frozen=True)
class OllamaSettings:
    """What a Modelfile says of a model, beside the paths of its files."""

    template: str | None = None  # in Go's syntax, with any default system prompt in it
    parameters: dict[str, Any] = field(default_factory=dict)  # as in Ollama's `params` file
    parser: str | None = None  # one that is built into Ollama, for replies that its general ones cannot read
    unmatched: dict[str, str] = field(default_factory=dict)  # by feature: how Ollama differs from the source


def ollama_settings(metadata: Metadata) -> OllamaSettings:
    """Needs no Ollama. A chat template that fails gives no Go template, and a sentence in `unmatched`."""
    if hyperparameter(metadata, "pooling_type") or architecture_of(metadata).is_encoder:
        return OllamaSettings()
    tokens = _list_at(metadata, _KEYS.LIST)
    derived, architecture = _derived(metadata, tokens), architecture_name(metadata)
    unmatched = derived.unmatched | unmatched_sampling(metadata)
    parser = None if architecture in _OWN_RENDERERS else derived.parser
    if architecture in _OWN_RENDERERS:
        unmatched["renderer"] = (
            f"For the architecture {architecture}, `ollama create` takes a built-in prompt and parser in place of any "
            "template, and they are not checked against the source. Any other difference is the template's."
        )
    elif parser and not (parser == "harmony" and architecture in _HARMONY_ARCHITECTURES):
        unmatched["parser"] = (
            f"Ollama parses the model's replies only with the Modelfile's `PARSER {parser}`, which a `template` file "
            "cannot give."
        )
    ends = dict.fromkeys([*derived.turn_ends, *(_token(metadata, key, tokens) for key in _ENDS)])
    # Ollama stops at the file's own ends anyway, so one that a Modelfile cannot hold is no loss.
    stop = [it for it in ends if it.strip() and it.isprintable() and it not in derived.never_ends]
    parameters = ({"stop": stop} if stop else {}) | sampling_parameters(metadata)
    return OllamaSettings(derived.template, parameters, parser, unmatched)


def _derived(metadata: Metadata, tokens: list[Any]) -> Derived:
    template = value_at(metadata, TEMPLATE_KEY)
    if not isinstance(template, str):
        return Derived()
    named = {name: _token(metadata, key, tokens) for name, key in _SPECIAL_TOKENS.items()}
    by_default = value_at(metadata, _KEYS.MODEL) == "llama" or value_at(metadata, _KEYS.PRE) in _ADD_BOS
    added_bos = named["bos_token"] if value_at(metadata, _KEYS.ADD_BOS, by_default) else ""
    source = SourceTemplate(template, str(value_at(metadata, f"{TEMPLATE_KEY}.tool_use", template)), named, added_bos)
    kinds = zip(tokens, _list_at(metadata, _KEYS.TOKEN_TYPE), strict=False)
    special = {it for it, kind in kinds if kind in (TokenType.CONTROL, TokenType.USER_DEFINED) and str(it).strip()}
    try:
        return derive(source, special)
    except ChildFailure as failure:
        return Derived(
            unmatched={"chat": f"Ollama gets no template, since the source's cannot be rendered: {failure}."}
        )


def _list_at(metadata: Metadata, key: str) -> list[Any]:
    found = value_at(metadata, key)
    return found if isinstance(found, list) else []


def _token(metadata: Metadata, key: str, tokens: list[Any]) -> str:
    number = value_at(metadata, key)
    return str(tokens[number]) if isinstance(number, int) and 0 <= number < len(tokens) else ""
