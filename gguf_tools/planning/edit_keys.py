"""Change the keys that the options name: names, chat templates, tokens, the pooling, and any other."""

import contextlib

from ..common import limits
from ..common.diagnostics import Diagnostic, note
from ..common.errors import Error, nearest, some
from ..container.header import ALIGNMENT_KEY
from ..container.values import Metadata, natural, value_at
from ..options import KeyOptions
from ..runtimes import accepted, hadamard, known_tokens, model_names, pooling, transform_record
from ..runtimes.architectures import NAME_KEY
from ..runtimes.chat_templates import is_template_key, template_keys
from ..storage.documents import parse_json, read_object, read_text
from ..storage.inputs import InputFile
from .edit_pooling import set_pooling
from .edit_tokens import TOKENS_KEY, edit_tokens
from .override_keys import override_keys

PRE_TOKENIZER_KEY = "tokenizer.ggml.pre"
_TOKENIZER_KEY = "tokenizer.ggml.model"
# Without one of these, gguf-check would take the file for another runtime's, and find nothing amiss.
_INDISPENSABLE = (NAME_KEY, ALIGNMENT_KEY, TOKENS_KEY, _TOKENIZER_KEY)


def edit_keys(metadata: Metadata, options: KeyOptions) -> list[Diagnostic]:
    """Change `metadata` in place, and give warnings. Raises `Error` for a change that the file cannot take."""
    warnings: list[Diagnostic] = []
    before = dict(metadata)
    _remove(metadata, options.remove_metadata, warnings)
    texts = {"general.name": options.general_name, "general.description": options.general_description}
    metadata |= {key: natural(text) for key, text in texts.items() if text}
    if templates := chat_templates_of(options):
        for key in list(filter(is_template_key, metadata)):
            del metadata[key]
        metadata |= template_keys(templates)
    warnings += edit_tokens(metadata, options)
    if options.pooling:
        warnings += set_pooling(metadata, options.pooling)
    override_keys(metadata, options.override_kv)
    _check_fixed_keys(before, metadata)
    _keep_tokenization(before, metadata, warnings)
    return warnings


def unanswered(warnings: list[Diagnostic], options: KeyOptions) -> list[Diagnostic]:
    """A source's warnings, less those that ask for a choice which the options make."""
    answers = {
        pooling.NO_POOLING: options.pooling,
        known_tokens.HIDDEN_THINKING: options.token_types or options.token_types_by_id,
    }
    return [warning for warning in warnings if not answers.get(warning.code)]


def with_pre_tokenizer(metadata: Metadata, name: str | None) -> Metadata:
    """The keys of a GGUF file, with this pre-tokenizer if one is named. Raises `Error` if it has no tokenizer."""
    if not name:
        return metadata
    if TOKENS_KEY not in metadata:
        raise Error("The file has no tokenizer. Leave out --pre-tokenizer.")
    return metadata | {PRE_TOKENIZER_KEY: natural(name)}


def _check_fixed_keys(before: Metadata, after: Metadata) -> None:
    for key in before | after:
        if before.get(key) == after.get(key):
            continue
        if key.startswith(hadamard.KEY_PREFIX):
            raise Error(f"{key:.200} says how the weights are stored, so a change gives garbage. Leave it as it is.")
        if key.startswith(transform_record.KEY_PREFIX):
            raise Error(
                f"{key:.200} records how the weights were transformed, and tells which adapters and importance "
                "matrices fit them. Leave it as it is."
            )
        if key in (accepted.NAMES_KEY, accepted.DESCRIPTIONS_KEY):
            raise Error(
                f"{key} records how the file differs from its source, which no edit changes. Leave it as it is."
            )


def _keep_tokenization(before: Metadata, after: Metadata, warnings: list[Diagnostic]) -> None:
    """Adapt a new name by which llama.cpp would tokenize otherwise than by the old one."""
    key = model_names.NAME_KEY
    if before.get(key) == after.get(key):
        return
    same_but_for_the_name = {name: it for name, it in after.items() if name != key}
    same_but_for_the_name |= {key: before[key]} if key in before else {}
    is_unloadable = model_names.lacks_phi3_tokens(same_but_for_the_name)
    wanted = model_names.Stripping() if is_unloadable else model_names.stripping_of(same_but_for_the_name)
    if model_names.stripping_of(after) != wanted:
        name = model_names.fitted_name(str(value_at(after, key, "")), wanted)
        after[key] = natural(name)
        text = (
            f"The name is written as '{name:.200}': llama.cpp tokenizes by whether it holds 'phi-3' or 'modern-bert'."
        )
        warnings.append(note("name-changed", key, text))


def _remove(metadata: Metadata, keys: tuple[str, ...], warnings: list[Diagnostic]) -> None:
    if needed := [key for key in keys if key in _INDISPENSABLE and key in metadata]:
        raise Error(f"The file cannot be read without {some(needed)}. Leave that out of --remove-metadata.")
    for key in dict.fromkeys(keys):
        if metadata.pop(key, None) is None:
            hint = f" The nearest is {nearest(key, metadata)}." if metadata else ""
            warnings.append(note("no-key-to-remove", key[:200], f"There is no key {key:.200} to remove.{hint}"))


def chat_templates_of(options: KeyOptions) -> dict[str, str]:
    """The templates that the options give, by name. Raises `Error` if a file cannot be read, or holds none.

    As in gguf_new_metadata.py, a template's own file wins over a config, and that over text.
    """
    if path := options.chat_template_file:
        templates = _by_name(read_text(InputFile.at(path, limits.MAX_SETTINGS_BYTES)))
    elif path := options.chat_template_config:
        templates = _by_name(read_object(InputFile.at(path)).get("chat_template"))
    elif text := options.chat_template:
        with contextlib.suppress(Error):  # a template too may begin with a bracket, as in [INST]
            if text.lstrip().startswith("[") and (named := _by_name(parse_json(text, "--chat-template"))):
                return named
        return {"default": text}
    else:
        return {}
    if not templates:
        raise Error(f"{path} holds no chat template. Give the model's chat_template.jinja as --chat-template-file.")
    return templates


def _by_name(given: object) -> dict[str, str]:
    """From any form that transformers saves: one text, a list of names and templates, or a dict. Else nothing."""
    if isinstance(given, str):
        given = {"default": given}
    elif isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {str(entry.get("name", "default")): entry.get("template") for entry in given}
    if isinstance(given, dict) and all(isinstance(text, str) and text.strip() for text in given.values()):
        return given
    return {}
