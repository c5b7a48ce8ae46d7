"""Special tokens: the role of each, and which ones are added to a prompt."""

from typing import Annotated, Any

from gguf import Keys
from pydantic import BeforeValidator

from gguf_tools.common.diagnostics import Diagnostic, major_difference, minor_difference
from gguf_tools.common.errors import Error, some
from gguf_tools.runtimes.known_tokens import STOPS
from gguf_tools.storage.documents import Document, validated

from . import codes
from .files import Pipeline, Step, TokenizerConfig, TokenizerFiles, flattened
from .stops import add_stops, add_suppressed, harmless_stop
from .vocabulary import Algorithm, TokenRole, Vocabulary

_ID_KEYS = {
    TokenRole.BOS: Keys.Tokenizer.BOS_ID,
    TokenRole.EOS: Keys.Tokenizer.EOS_ID,
    TokenRole.UNK: Keys.Tokenizer.UNK_ID,
    TokenRole.SEP: Keys.Tokenizer.SEP_ID,
    TokenRole.PAD: Keys.Tokenizer.PAD_ID,
    TokenRole.MASK: Keys.Tokenizer.MASK_ID,
}
_CLEAN_SPACES_KEY = "tokenizer.ggml.clean_spaces"  # the gguf package has no name for it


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
    vocabulary: Vocabulary, files: TokenizerFiles, config: dict[str, Any], rows: int, warnings: list[Diagnostic]
) -> set[int]:
    """Mark the special tokens, and add the keys for their roles. Gives the ids that have a role, or stop generation.

    `config` is config.json. Raises `Error` if the tokenizer ends each text with tokens that llama.cpp cannot add.
    """
    texts = {at: text for text, at in vocabulary.ids.items()}
    named = _named_tokens(vocabulary, files.config, warnings)
    listed = _listed_ids(files, config, texts)
    # The token that the tokenizer names for a role wins over the ids in the model's configs.
    ids = {role: found[0] for role, found in listed.items() if found} | named
    stops = listed[TokenRole.EOS] + vocabulary.stops
    if TokenRole.EOS in ids:
        stops = [ids[TokenRole.EOS], *stops]
    stop_texts = STOPS | {texts[at] for at in stops}
    vocabulary.hide_markers(stop_texts.__contains__)

    if files.has_pipeline_file and files.pipeline:  # transformers then ignores add_bos_token and add_eos_token
        before, after = _wrapping_of_pipeline(files.pipeline, texts)
    else:
        before, after = _wrapping_of_config(files.config, ids, vocabulary.wrapped_in)
    opening = vocabulary.opening or {texts.get(at, ""): at for at in before}
    if len(before) > 1 or vocabulary.opening:  # GLM's [gMASK]<sop>
        _report_opening(list(opening), files.config.tokenizer_class, warnings)
        before = []
    elif vocabulary.algorithm is Algorithm.WORDPIECE and not (before and after):
        text = f"llama.cpp puts 2 tokens around each text, [CLS] and [SEP], and the source {len(before + after)}."
        warnings.append(major_difference(codes.OPENING_TOKENS, "post_processor", text))
    elif vocabulary.algorithm is Algorithm.GEMMA4_BPE and not before:
        text = "llama.cpp begins each text with <bos>, as the model's chats begin. The source's tokenizer does not."
        warnings.append(minor_difference(codes.OPENING_TOKENS, "<bos>", text))
    first, last = next(iter(before), None), next(iter(after), None)
    for role, key, at in (
        (TokenRole.BOS, Keys.Tokenizer.ADD_BOS, first),
        (TokenRole.EOS, Keys.Tokenizer.ADD_EOS, last),
    ):
        vocabulary.keys[key] = at is not None
        if at is None:
            continue
        if at not in texts:
            raise Error(f"The tokenizer adds the id {at} to each text, but has no such token. Save it again.")
        ids[role] = at
    if last is not None and vocabulary.algorithm is Algorithm.WORDPIECE:
        ids[TokenRole.SEP] = last  # WordPiece ends a text with this one

    if TokenRole.EOS not in ids and (eos := harmless_stop(vocabulary, rows, warnings)) is not None:
        ids[TokenRole.EOS] = eos
    if TokenRole.EOS in ids:
        ids.setdefault(TokenRole.BOS, ids[TokenRole.EOS])  # else the runtime takes token 11, whatever that is
        add_stops(vocabulary, ids[TokenRole.EOS], {at: texts[at] for at in stops}, warnings)
    vocabulary.keys |= {_ID_KEYS[role]: at for role, at in ids.items() if role in _ID_KEYS}
    vocabulary.keys[_CLEAN_SPACES_KEY] = False
    add_suppressed(vocabulary, files.folder, config, rows, stops)
    return {*ids.values(), *stops}


def _report_opening(tokens: list[str], tokenizer_class: str | None, warnings: list[Diagnostic]) -> None:
    opening = "".join(tokens)
    text = (
        f"The tokenizer ({tokenizer_class or 'tokenizer.json':.80}) puts {opening:.200} before each text. llama.cpp "
        f"can add only one token, so a plain prompt lacks these {len(tokens)} unless you write them. A chat gets them "
        "from its template."
    )
    warnings.append(major_difference(codes.OPENING_TOKENS, opening, text))


def _named_tokens(
    vocabulary: Vocabulary, settings: TokenizerConfig, warnings: list[Diagnostic]
) -> dict[TokenRole, int]:
    """Mark every token that the settings call special, and give the ids of those with a role."""
    named = {role: getattr(settings, f"{role}_token") or vocabulary.roles.get(role) for role in TokenRole}
    for text in (*named.values(), *settings.additional_special_tokens, *settings.extra_special_tokens):
        vocabulary.mark_special(text)
    unknown = [f"{role}_token {text}" for role, text in named.items() if text and text not in vocabulary.ids]
    if unknown:
        text = f"Not in the vocabulary, so left unset: {some(unknown)}."
        warnings.append(minor_difference("unknown-special-token", unknown[0], text))
    vocabulary.roles = {role: text for role, text in named.items() if text}
    return {role: vocabulary.ids[text] for role, text in named.items() if text in vocabulary.ids}


def _listed_ids(files: TokenizerFiles, config: dict[str, Any], texts: dict[int, str]) -> dict[TokenRole, list[int]]:
    """The ids that generation_config.json and then config.json give for each role, as far as they are tokens."""
    generation = validated(_TokenIds, files.folder.json("generation_config.json"), "generation_config.json")
    model = validated(_TokenIds, config, "config.json")
    listed = {
        TokenRole.BOS: generation.bos_token_id + model.bos_token_id,
        TokenRole.EOS: generation.eos_token_id + model.eos_token_id,
        TokenRole.PAD: generation.pad_token_id + model.pad_token_id,
    }
    return {role: [at for at in ids if at in texts] for role, ids in listed.items()}


def _wrapping_of_config(
    settings: TokenizerConfig, ids: dict[TokenRole, int], usual: tuple[TokenRole, ...]
) -> tuple[list[int], list[int]]:
    """The tokens before and after every text. `usual` is what this kind of tokenizer adds unless told otherwise."""
    sides = (TokenRole.CLS, TokenRole.SEP) if TokenRole.CLS in usual else (TokenRole.BOS, TokenRole.EOS)
    stated = {TokenRole.BOS: settings.add_bos_token, TokenRole.EOS: settings.add_eos_token}
    added = {role for role in usual if stated.get(role) is None} | {role for role, adds in stated.items() if adds}
    before, after = ([ids[role]] if role in added and role in ids else [] for role in sides)
    return before, after


def _wrapping_of_pipeline(pipeline: Pipeline, texts: dict[int, str]) -> tuple[list[int], list[int]]:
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
    if len(after) > 1 or (len(before) > 1 and (after or not all(at in texts for at in before))):
        raise Error(
            f"The tokenizer puts the ids {before} before each text and {after} after it, but llama.cpp adds at most "
            "one on each side. Move the others into the chat template."
        )
    return before, after


def _template_ids(step: Step, name: str) -> list[int]:
    ids = step.special_tokens.get(name, {}).get("ids")
    if not isinstance(ids, list) or not all(isinstance(at, int) for at in ids):
        raise Error("tokenizer.json's post_processor names a token that it does not define. Save it again.")
    return ids
