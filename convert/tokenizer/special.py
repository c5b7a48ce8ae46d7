"""Special tokens: which ones are added to a prompt, and which ones stop generation."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from gguf_tools.common.errors import Error, some
from gguf_tools.storage.documents import Document, validated

from .files import TokenizerFiles, flattened
from .vocabulary import Vocabulary

Ids = Annotated[list[int], BeforeValidator(lambda it: [] if it is None else it if isinstance(it, list) else [it])]

_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}  # sic
# llama.cpp stops at these by their text, so they need none of its three keys.
_ALWAYS_STOP = {
    *(
        "<|eot_id|>",
        "<|eom_id|>",
        "<|eot|>",
        "<|im_end|>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|return|>",
        "<|call|>",
    ),
    *("<end_of_turn>", "<turn|>", "<eos>", "<EOT>", "<｜end▁of▁sentence｜>"),
}


class _TokenIds(Document):
    bos_token_id: Ids = []
    eos_token_id: Ids = []
    pad_token_id: Ids = []


def add_special_tokens(
    vocabulary: Vocabulary, files: TokenizerFiles, config: dict[str, Any], warnings: list[str]
) -> None:
    settings, texts = files.config, {at: text for text, at in vocabulary.ids.items()}
    named = {role: getattr(settings, f"{role}_token") or vocabulary.roles.get(role) for role in (*_KEYS, "cls")}
    for text in (*named.values(), *settings.additional_special_tokens, *settings.extra_special_tokens):
        vocabulary.mark_special(text)
    if unknown := [f"{role}_token {text}" for role, text in named.items() if text and text not in vocabulary.ids]:
        warnings.append(f"Not in the vocabulary, so left unset: {some(unknown)}.")

    ids = {role: vocabulary.ids[text] for role, text in named.items() if text in vocabulary.ids}
    copies = [
        validated(_TokenIds, content, subject)
        for content, subject in (
            (files.folder.json("generation_config.json"), "generation_config.json"),
            (config, "config.json"),
        )
    ]
    listed = {
        role: [at for copy in copies for at in getattr(copy, f"{role}_token_id") if at in texts]
        for role in ("bos", "eos", "pad")
    }
    ids = {role: found[0] for role, found in listed.items() if found} | ids
    stops = list(dict.fromkeys([*([ids["eos"]] if "eos" in ids else []), *listed["eos"]]))

    first, last = _wrapping(files, ids, vocabulary.wrapped_in)
    for role, at in (("bos", first), ("eos", last)):
        vocabulary.keys[f"add_{role}_token"] = at is not None
        if at is not None:
            if at not in texts:
                raise Error(f"The tokenizer adds the id {at} to each text, but has no such token. Save it again.")
            ids[role] = at
    if last is not None and vocabulary.keys["model"] == "bert":
        ids["sep"] = last  # WordPiece ends a text with this one
    if "eos" not in ids:
        warnings.append("The model names no end-of-sequence token, so llama.cpp will guess one. Set eos_token_id.")
    else:
        ids.setdefault("bos", ids["eos"])  # else the runtime takes token 11, whatever that is
    vocabulary.keys |= {f"{_KEYS[role]}_token_id": at for role, at in ids.items() if role in _KEYS}
    vocabulary.keys["clean_spaces"] = False

    others = sorted((at for at in stops if at != ids["eos"]), key=lambda at: texts[at] in _ALWAYS_STOP)
    vocabulary.keys |= dict(zip(("eot_token_id", "eom_token_id"), others, strict=False))
    if len(others) > 2:
        lost = [texts[at] for at in others[2:] if texts[at] not in _ALWAYS_STOP]
        outcome = f"generation will not stop at {some(lost)}" if lost else "it knows the others by their text"
        warnings.append(f"The model has {len(others) + 1} stop tokens, and llama.cpp has keys for three; {outcome}.")


def _wrapping(files: TokenizerFiles, ids: dict[str, int], usual: tuple[str, ...]) -> tuple[int | None, int | None]:
    """The tokens that go before and after every text. Where there is a tokenizer.json, transformers follows it."""
    if not files.has_pipeline_file or files.pipeline is None:
        if "cls" in usual:
            return ids.get("cls"), ids.get("sep")
        asked = {"bos": files.config.add_bos_token, "eos": files.config.add_eos_token}
        first, last = (
            ids.get(role) if wish or (wish is None and role in usual) else None for role, wish in asked.items()
        )
        return first, last
    before: list[int] = []
    after: list[int] = []
    for step in flattened(files.pipeline.post_processor):
        if step.cls and step.sep:
            before, after = [step.cls[1], *before], [*after, step.sep[1]]
        side = before
        for item in step.single:
            if "SpecialToken" not in item:
                side = after
                continue
            found = step.special_tokens.get(str(item["SpecialToken"].get("id")), {}).get("ids")
            if not isinstance(found, list) or not all(isinstance(at, int) for at in found):
                raise Error("tokenizer.json's post_processor names a token that it does not define. Save it again.")
            side += found
    if len(before) > 1 or len(after) > 1:
        raise Error(
            f"The tokenizer puts the ids {before} before each text and {after} after it, but llama.cpp adds at most "
            "one on each side. Move the others into the chat template."
        )
    return next(iter(before), None), next(iter(after), None)
