"""Special tokens: which ones are added to a prompt, and which ones stop generation."""

from typing import Annotated, Any

from gguf import Keys
from pydantic import BeforeValidator

from gguf_tools.common.errors import Error, some
from gguf_tools.storage.documents import Document, validated

from .files import Pipeline, Step, TokenizerConfig, TokenizerFiles, flattened
from .vocabulary import Algorithm, Role, Vocabulary

_ID_KEYS = {
    Role.BOS: Keys.Tokenizer.BOS_ID,
    Role.EOS: Keys.Tokenizer.EOS_ID,
    Role.UNK: Keys.Tokenizer.UNK_ID,
    Role.SEP: Keys.Tokenizer.SEP_ID,
    Role.PAD: Keys.Tokenizer.PAD_ID,
    Role.MASK: Keys.Tokenizer.MASK_ID,
}
_CLEAN_SPACES_KEY = "tokenizer.ggml.clean_spaces"  # the gguf package has no name for it
# llama.cpp stops at these by their text, so they need none of its three keys.
_ALWAYS_STOP = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
}


def _as_list(ids: object) -> object:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


_Ids = Annotated[list[int], BeforeValidator(_as_list)]


class _TokenIds(Document):
    bos_token_id: _Ids = []
    eos_token_id: _Ids = []
    pad_token_id: _Ids = []


def add_special_tokens(
    vocabulary: Vocabulary, files: TokenizerFiles, config: dict[str, Any], warnings: list[str]
) -> None:
    """Mark the special tokens, and add the keys for their roles. `config` is config.json.

    Raises `Error` if the tokenizer wraps each text in tokens that llama.cpp cannot add.
    """
    texts = {at: text for text, at in vocabulary.ids.items()}
    named = _named_tokens(vocabulary, files.config, warnings)
    listed = _listed_ids(files, config, texts)
    # The token that the tokenizer names for a role wins over the ids in the model's configs.
    ids = {role: found[0] for role, found in listed.items() if found} | named
    stops = listed[Role.EOS]
    if Role.EOS in ids:
        stops = [ids[Role.EOS], *stops]
    stop_texts = _ALWAYS_STOP | {texts[at] for at in stops}
    vocabulary.hide_markers(stop_texts.__contains__)

    if files.has_pipeline_file and files.pipeline:  # transformers then ignores add_bos_token and add_eos_token
        first, last = _wrapping_of_pipeline(files.pipeline, texts, warnings)
    else:
        first, last = _wrapping_of_config(files.config, ids, vocabulary.wrapped_in)
    for role, key, at in ((Role.BOS, Keys.Tokenizer.ADD_BOS, first), (Role.EOS, Keys.Tokenizer.ADD_EOS, last)):
        vocabulary.keys[key] = at is not None
        if at is None:
            continue
        if at not in texts:
            raise Error(f"The tokenizer adds the id {at} to each text, but has no such token. Save it again.")
        ids[role] = at
    if last is not None and vocabulary.algorithm is Algorithm.WORDPIECE:
        ids[Role.SEP] = last  # WordPiece ends a text with this one

    if Role.EOS in ids:
        ids.setdefault(Role.BOS, ids[Role.EOS])  # else the runtime takes token 11, whatever that is
    else:
        warnings.append("The model names no end-of-sequence token, so llama.cpp will guess one. Set eos_token_id.")
    vocabulary.keys |= {_ID_KEYS[role]: at for role, at in ids.items() if role in _ID_KEYS}
    vocabulary.keys[_CLEAN_SPACES_KEY] = False
    _add_other_stops(vocabulary, {at: texts[at] for at in stops if at != ids[Role.EOS]}, warnings)


def _named_tokens(vocabulary: Vocabulary, settings: TokenizerConfig, warnings: list[str]) -> dict[Role, int]:
    """Mark every token that the settings call special, and give the ids of those with a role."""
    named = {role: getattr(settings, f"{role}_token") or vocabulary.roles.get(role) for role in Role}
    for text in (*named.values(), *settings.additional_special_tokens, *settings.extra_special_tokens):
        vocabulary.mark_special(text)
    unknown = [f"{role}_token {text}" for role, text in named.items() if text and text not in vocabulary.ids]
    if unknown:
        warnings.append(f"Not in the vocabulary, so left unset: {some(unknown)}.")
    return {role: vocabulary.ids[text] for role, text in named.items() if text in vocabulary.ids}


def _listed_ids(files: TokenizerFiles, config: dict[str, Any], texts: dict[int, str]) -> dict[Role, list[int]]:
    """The ids that generation_config.json and then config.json give for each role, as far as they are tokens."""
    generation = validated(_TokenIds, files.folder.json("generation_config.json"), "generation_config.json")
    model = validated(_TokenIds, config, "config.json")
    listed = {
        Role.BOS: generation.bos_token_id + model.bos_token_id,
        Role.EOS: generation.eos_token_id + model.eos_token_id,
        Role.PAD: generation.pad_token_id + model.pad_token_id,
    }
    return {role: [at for at in ids if at in texts] for role, ids in listed.items()}


def _add_other_stops(vocabulary: Vocabulary, stops: dict[int, str], warnings: list[str]) -> None:
    """Beside EOS there are two keys for stop tokens. They go first to those that llama.cpp does not know by text."""
    ranked = sorted(stops, key=lambda at: stops[at] in _ALWAYS_STOP)
    keys = (Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
    vocabulary.keys |= dict(zip(keys, ranked, strict=False))
    if without_key := ranked[len(keys) :]:
        lost = [stops[at] for at in without_key if stops[at] not in _ALWAYS_STOP]
        outcome = f"generation will not stop at {some(lost)}" if lost else "it knows the others by their text"
        warnings.append(f"The model has {len(stops) + 1} stop tokens, and llama.cpp has keys for three; {outcome}.")


def _wrapping_of_config(
    settings: TokenizerConfig, ids: dict[Role, int], usual: tuple[Role, ...]
) -> tuple[int | None, int | None]:
    """The tokens before and after every text. `usual` is what this kind of tokenizer adds unless told otherwise."""
    if Role.CLS in usual:
        return ids.get(Role.CLS), ids.get(Role.SEP)
    adds_bos = Role.BOS in usual if settings.add_bos_token is None else settings.add_bos_token
    adds_eos = Role.EOS in usual if settings.add_eos_token is None else settings.add_eos_token
    first = ids.get(Role.BOS) if adds_bos else None
    last = ids.get(Role.EOS) if adds_eos else None
    return first, last


def _wrapping_of_pipeline(
    pipeline: Pipeline, texts: dict[int, str], warnings: list[str]
) -> tuple[int | None, int | None]:
    """The tokens that the post-processor puts before and after every text."""
    before: list[int] = []
    after: list[int] = []
    for step in flattened(pipeline.post_processor):
        if step.cls and step.sep:  # BERT's and RoBERTa's, each a text and an id
            before.insert(0, step.cls[1])
            after.append(step.sep[1])
        side = before
        for item in step.single:  # a template: special tokens, the text, then more special tokens
            if "SpecialToken" in item:
                side.extend(_template_ids(step, str(item["SpecialToken"].get("id"))))
            else:
                side = after
    if len(before) > 1 and not after and all(at in texts for at in before):
        # GLM's [gMASK]<sop>. transformers adds nothing to a chat prompt either: the template holds these itself.
        opening = "".join(texts[at] for at in before)
        warnings.append(
            f"The tokenizer puts {opening:.200} before each text, but llama.cpp adds at most one token, so it will add "
            "none. Chat prompts are not affected. Begin any other prompt with these tokens yourself."
        )
        return None, None
    if len(before) > 1 or len(after) > 1:
        raise Error(
            f"The tokenizer puts the ids {before} before each text and {after} after it, but llama.cpp adds at most "
            "one on each side. Move the others into the chat template."
        )
    return next(iter(before), None), next(iter(after), None)


def _template_ids(step: Step, name: str) -> list[int]:
    ids = step.special_tokens.get(name, {}).get("ids")
    if not isinstance(ids, list) or not all(isinstance(at, int) for at in ids):
        raise Error("tokenizer.json's post_processor names a token that it does not define. Save it again.")
    return ids
