"""What sentence-transformers does to a text before the model and after it. llama.cpp takes each text as it is."""

from collections.abc import Iterator
from typing import Any

from gguf import Keys

from gguf_tools.common.diagnostics import Diagnostic, major_difference, minor_difference, note
from gguf_tools.common.errors import some
from gguf_tools.container.values import Metadata, value_at
from gguf_tools.storage.documents import Document, validated

from ..builder import Model
from .pooling import module_settings, modules_of
from .qwen_reranker import RERANK_TEMPLATE_KEY

_MODEL_CONFIG = "config_sentence_transformers.json"
_TRANSFORMER_CONFIG = "sentence_bert_config.json"


class _ModelConfig(Document):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _TransformerConfig(Document):
    modality_config: dict[str, Any] | None = None
    max_seq_length: int | None = None


def prompt_differences(model: Model, tokenizer: Metadata) -> Iterator[Diagnostic]:
    """How an embedder's or a reranker's file differs from it on the same text. `tokenizer` has any rerank template."""
    modules = modules_of(model.folder)
    if not (modules or model.scores):
        return
    settings = validated(_ModelConfig, model.folder.json(_MODEL_CONFIG), _MODEL_CONFIG)
    transformer = validated(_TransformerConfig, model.folder.json(_TRANSFORMER_CONFIG), _TRANSFORMER_CONFIG)
    rerank_template = value_at(tokenizer, RERANK_TEMPLATE_KEY, "")

    # With no modules.json, CrossEncoder applies any chat template that the tokenizer has.
    is_wrapped = "message" in (transformer.modality_config or {}) or not modules
    if is_wrapped and Keys.Tokenizer.CHAT_TEMPLATE in tokenizer and not rerank_template:
        text = (
            "sentence-transformers puts each input through the chat template, and llama.cpp does not, so every input "
            "gets other tokens. Apply the template to each text before you send it."
        )
        yield major_difference("input-template", Keys.Tokenizer.CHAT_TEMPLATE, text)

    prompts = {name: prompt for name, prompt in (settings.prompts or {}).items() if prompt}
    default = prompts.get(settings.default_prompt_name or "")
    if default and default not in rerank_template:
        text = (
            f"sentence-transformers puts the prompt {default!r:.200} ({len(default)} characters) before every input, "
            "and llama.cpp does not. Put it before each text that you send."
        )
        yield major_difference("default-prompt", "default_prompt_name", text)
    elif prompts and not model.scores:
        listing = some(f"{name:.40} {prompt!r:.120}" for name, prompt in prompts.items())
        yield note(
            "named-prompts", "prompts", f"llama.cpp has no named prompts. Put them before your texts: {listing}."
        )

    poolings = [module_settings(model.folder, module) for module in modules if module.kind == "Pooling"]
    if prompts and any(pooling.get("include_prompt") is False for pooling in poolings):
        text = (
            f"sentence-transformers leaves a prompt's tokens, of up to {max(map(len, prompts.values()))} characters, "
            "out of the pooling. llama.cpp pools every token."
        )
        yield major_difference("prompt-pooling", "include_prompt", text)
    yield from _length_differences(model, settings.truncate_dim, transformer.max_seq_length)


def _length_differences(model: Model, kept_dimensions: int | None, kept_tokens: int | None) -> Iterator[Diagnostic]:
    prefix = model.architecture
    hidden = value_at(model.keys, f"{prefix}.embedding_length")
    width = value_at(model.keys, f"{prefix}.embedding_length_out", hidden)
    if kept_dimensions and kept_dimensions < width:
        text = (
            f"sentence-transformers keeps the first {kept_dimensions} dimensions of each embedding (truncate_dim), and "
            f"llama.cpp gives all {width}. Cut them yourself."
        )
        yield major_difference("truncate-dim", "truncate_dim", text)
    if kept_tokens and kept_tokens < value_at(model.keys, f"{prefix}.context_length", 0):
        text = f"sentence-transformers reads only the first {kept_tokens} tokens of a text, and llama.cpp reads on."
        yield minor_difference("max-seq-length", "max_seq_length", text)
