"""Compare tokenization, stop tokens and the chat template."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gguf import Keys, TokenType

from gguf_tools.common.errors import some
from gguf_tools.common.steps import log_step
from gguf_tools.container.values import Metadata, value_at

from .. import templates
from ..child_process import RuntimeFailure, in_child
from ..chunks import BUILT_IN_TEXT
from . import llama
from .differences import Difference
from .reference import Reference

_KEYS = Keys.Tokenizer
_TABLES = (_KEYS.LIST, _KEYS.MERGES, _KEYS.SCORES, _KEYS.TOKEN_TYPE)
_SETTINGS = (_KEYS.PRE, _KEYS.ADD_BOS, _KEYS.ADD_EOS, _KEYS.BOS_ID, _KEYS.ADD_PREFIX, _KEYS.MODEL)
_TOKENS_IN_A_TEXT = 8
_AWKWARD = [
    "Hello world, it's 2024 and we'll count 10, 42, 128, 256, 1234567 or 3.14159!",
    "one  two   three\ttabs\t\tand trailing   ",
    "lines.\n\n\nand?\r\nreturns,  \n \n end!\n\n",
    "café naïve Ångström Straße İstanbul",
    "你好，世界。こんにちは мир مرحبا",
    "emoji 🦙🚀 ½ ²³",
    "def f(x):\n    return x**2 // 10  # comment\n\nif a<=b: print(f'{x!r}/path/')",
    "CamelCaseWords HTTPServer DON'T They're ... ?!?! ((x)) $100 #1",
]
_USER = {"role": "user", "content": " Why is the sky blue? "}
_REPLY = {"role": "assistant", "content": "Scattering.\n"}
_CONVERSATIONS = [[_USER], [_USER, _REPLY, _USER], [{"role": "system", "content": "Be brief."}, _USER]]
_TEMPLATE_SECONDS = 30


@dataclass(frozen=True)
class Expected:
    """What a right file gives in llama.cpp.

    Where even a fresh conversion differs from the source, llama.cpp falls short and a file is not to blame. Such texts
    are left out of `tokens`, and noted in `warnings`, or in `problems` if they are most of the texts.
    """

    tokens: dict[str, list[int]]
    stops: set[int]
    problems: list[str]
    warnings: list[str]


def expected_of(reference: Reference) -> Expected:
    """Tokenize the test texts with the source's tokenizer, and in llama.cpp with a fresh conversion of it."""
    log_step("Tokenizing the test texts")
    texts = [*_AWKWARD, *BUILT_IN_TEXT.read_text(encoding="utf-8").split("\n\n")]
    fresh = in_child(partial(llama.tokenize, reference.vocabulary_file, texts))
    agreed = dict(zip(texts, fresh.tokens, strict=True))
    if reference.encode:
        agreed = {text: tokens for text, tokens in agreed.items() if tokens == reference.encode(text)}

    problems: list[str] = []
    warnings: list[str] = []
    if differing := [text for text in texts if text not in agreed]:
        share = f"{len(differing)} of {len(texts)} texts, such as {differing[0]!r:.80}"
        note = f"llama.cpp cannot match the source's tokenizer on {share}."
        if len(differing) > len(texts) // 2:
            problems.append(note)
        else:
            warnings.append(note)
    if lost := reference.stop_tokens - fresh.stop_tokens:
        warnings.append(f"llama.cpp cannot stop at the source's tokens {_listed(lost)}.")
    return Expected(agreed, fresh.stop_tokens, problems, warnings)


def vocabulary_differences(
    path: Path, metadata: Metadata, reference: Reference, expected: Expected
) -> Iterator[Difference]:
    """How a file's tokens, stop tokens and chat templates differ. Raises `RuntimeFailure` if it does not load."""
    original = reference.original.metadata
    changed = tuple(key for key in (*_SETTINGS, *_TABLES) if metadata.get(key) != original.get(key))
    wanted = dict(expected.tokens)
    if any(key in _TABLES for key in changed):
        yield from _renamed_tokens(metadata, original)
        wanted |= _whole_vocabulary(reference)
    found = in_child(partial(llama.tokenize, path, list(wanted)))
    if wrong := [text for text, tokens in zip(wanted, found.tokens, strict=True) if tokens != wanted[text]]:
        names = changed or (Keys.General.NAME,)  # llama.cpp tokenizes a model named Phi-3 in its own way
        share = f"{len(wrong)} of {len(wanted)} texts get other tokens than in the source"
        yield Difference(names, f"{share}, such as {wrong[0]!r:.80}. Check {some(names)}.")
    yield from _stop_differences(found.stop_tokens, expected.stops, original)
    yield from _template_differences(metadata, original)


def _ordinary_tokens(metadata: Metadata) -> list[int]:
    """Converters differ, to no effect, in how they spell the other kinds: padding, bytes and added tokens."""
    kinds = value_at(metadata, _KEYS.TOKEN_TYPE) or []
    return [token for token, kind in enumerate(kinds) if kind == TokenType.NORMAL]


def _renamed_tokens(metadata: Metadata, original: Metadata) -> Iterator[Difference]:
    texts, wanted = value_at(metadata, _KEYS.LIST), value_at(original, _KEYS.LIST)
    if not isinstance(texts, list) or not wanted:
        return  # then llama.cpp does not load it
    if renamed := [token for token in _ordinary_tokens(original) if texts[token : token + 1] != [wanted[token]]]:
        yield Difference((_KEYS.LIST,), f"{_KEYS.LIST} has other texts than the source at {_listed(set(renamed))}.")


def _whole_vocabulary(reference: Reference) -> dict[str, list[int]]:
    """The tokens of texts that use every merge and score, where a fresh conversion and the source agree on them."""
    texts = in_child(partial(llama.spell_vocabulary, reference.vocabulary_file, _TOKENS_IN_A_TEXT))
    fresh = zip(texts, in_child(partial(llama.tokenize, reference.vocabulary_file, texts)).tokens, strict=True)
    return {text: tokens for text, tokens in fresh if not reference.encode or reference.encode(text) == tokens}


def _stop_differences(stops: set[int], wanted: set[int], original: Metadata) -> Iterator[Difference]:
    names = (_KEYS.EOS_ID, _KEYS.EOT_ID, _KEYS.EOM_ID)
    if lost := wanted - stops:
        yield Difference(names, f"Generation does not stop at {_listed(lost)}. Check {_KEYS.EOS_ID}.")
    if early := (stops - wanted).intersection(_ordinary_tokens(original)):
        yield Difference(names, f"Generation stops at the ordinary tokens {_listed(early)}. Check {some(names)}.")


def _template_differences(metadata: Metadata, original: Metadata) -> Iterator[Difference]:
    for key in original:
        is_template = key == _KEYS.CHAT_TEMPLATE or key.startswith(f"{_KEYS.CHAT_TEMPLATE}.")
        if is_template and metadata.get(key) != original[key]:
            yield _template_difference(key, str(value_at(metadata, key) or ""), str(value_at(original, key)))
    template = str(value_at(metadata, _KEYS.CHAT_TEMPLATE))
    for variable, key in (("bos_token", _KEYS.BOS_ID), ("eos_token", _KEYS.EOS_ID)):
        token, wanted = value_at(metadata, key), value_at(original, key)
        if variable in template and token != wanted:
            yield Difference(
                (key,), f"{key} is {token}, where the source gives {wanted}, and the chat template uses it."
            )


def _template_difference(key: str, template: str, expected: str) -> Difference:
    """Templates may differ in their text, as long as they give the same prompts."""
    try:
        prompts, expected_prompts = _prompts(template), _prompts(expected)
    except RuntimeFailure as failure:
        return Difference((key,), f"{key} cannot be rendered: {failure}.")
    for prompt, right in zip(prompts, expected_prompts, strict=True):
        if prompt != right:
            return Difference((key,), f"{key} gives {prompt!r:.100}, where the source's gives {right!r:.100}.")
    return Difference((key,), f"{key} is not the source's, but gives its prompts for plain chats.", is_fault=False)


def _prompts(template: str) -> list[str]:
    return in_child(partial(templates.render, template, _CONVERSATIONS), timeout=_TEMPLATE_SECONDS)


def _listed(tokens: set[int]) -> str:
    return some(map(str, sorted(tokens)))
