"""The tokens that llama.cpp makes special by their text, whatever type a file gives them."""

from collections.abc import Collection, Container

from gguf import Keys, TokenType

from gguf_tools.common.diagnostics import Diagnostic, minor_difference, note
from gguf_tools.common.errors import some
from gguf_tools.runtimes.known_tokens import HIDDEN_THINKING, PRINTED, STOPS

from . import codes
from .vocabulary import Algorithm, Vocabulary

REPOSITORY_MARKERS = {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"}
FILE_MARKERS = {"<|file_sep|>", "<|plamo:file_separator|>"}
# Of each of these three groups, one is a stop token too, unless the group's key names another token.
_INFILL_STOPS = {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", *REPOSITORY_MARKERS, *FILE_MARKERS}
_OTHER_MARKERS = {
    *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<PRE>", "<|code_prefix|>", "<|prefix|>"),
    *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<SUF>", "<|code_suffix|>", "<|suffix|>"),
    *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<MID>", "<|code_middle|>", "<|middle|>"),
    *PRINTED,
}
# Every other pre-tokenizer cuts between a letter and the bracket after it, so that no text gives one of these tokens.
_KEEPING_BRACKETS = ("bloom", "gpt3-finnish", "poro-chat", "viking", "superbpe", "zonos3", "mmbert", "domyn-small")
_THINKING = ("<think>", "</think>")
DISGUISE = "\u00e2\u0123\u0142"  # the invisible U+2060, as byte-level BPE spells it


def never_stops(texts: Container[str]) -> set[str]:
    """The stop tokens that llama.cpp takes back in this vocabulary, even if a key names them."""
    taken_back = set()
    if ("<|call|>" in texts or "<|calls|>" in texts) and ("<|return|>" in texts or "<|flush|>" in texts):
        taken_back.add("<|end|>")
    if "<|tool_response>" in texts or '<rfl:parameter name="' in texts:
        taken_back.add("</s>")
    return taken_back


def keep_ordinary(
    vocabulary: Vocabulary, meant: Container[int], templates: Collection[str], warnings: list[Diagnostic]
) -> None:
    """Respell ordinary tokens such as Qwen's </s>, so that llama.cpp neither looks for them in a text nor stops there.

    The ids in `meant`, and the tokens that a template holds, are special after all.
    """
    ids, stops = vocabulary.ids, STOPS - never_stops(vocabulary.ids)
    kinds = {
        text: vocabulary.types.get(ids[text], TokenType.NORMAL)
        for text in sorted(stops | _INFILL_STOPS | _OTHER_MARKERS)
        if text in ids and ids[text] not in meant and not any(text in template for template in templates)
    }
    is_byte_level = vocabulary.algorithm is Algorithm.BYTE_LEVEL_BPE
    if is_byte_level and vocabulary.keys[Keys.Tokenizer.PRE] not in _KEEPING_BRACKETS:
        _disguise(vocabulary, {text for text, kind in kinds.items() if kind == TokenType.NORMAL})
    # A text does give the others, so another spelling would change its tokens.
    printed = (TokenType.NORMAL, TokenType.USER_DEFINED)
    left = [text for text, kind in kinds.items() if text in ids and text not in _OTHER_MARKERS and kind in printed]
    if left and vocabulary.algorithm is not Algorithm.WORDPIECE:
        text = f"llama.cpp knows {some(left)} by its text, and ends a reply that holds it. The source goes on."
        warnings.append(minor_difference(codes.STOP_BY_TEXT, left[0], text))


def note_hidden_thinking(vocabulary: Vocabulary, warnings: list[Diagnostic]) -> None:
    """Warn of a special <think>. llama.cpp prints a control token only if its chat parser has a use for it."""
    ids, types = vocabulary.ids, vocabulary.types
    if hidden := [text for text in _THINKING if text in ids and types.get(ids[text]) == TokenType.CONTROL]:
        flags = " ".join(f"--token-type '{text}' user-defined" for text in hidden)
        text = f"llama.cpp may leave the special {' and '.join(hidden)} out of a reply. To prevent that, add {flags}."
        warnings.append(note(HIDDEN_THINKING, hidden[0], text))


def _disguise(vocabulary: Vocabulary, texts: set[str]) -> None:
    if not texts:
        return
    for text in texts:
        vocabulary.ids[text + DISGUISE] = vocabulary.ids.pop(text)
    # Other readers of GGUF refuse a merge of tokens that the file lacks. Each of these texts has a bracket.
    vocabulary.merges = [
        line
        for line in vocabulary.merges or []
        if ("<" not in line and "[" not in line) or texts.isdisjoint((line.replace(" ", ""), *line.split(" ")))
    ]
