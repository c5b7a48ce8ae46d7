"""Compare tokenization, stop tokens and the chat template."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gguf import Keys, TokenType

from gguf_tools.common.diagnostics import Diagnostic, Severity, minor_difference
from gguf_tools.common.errors import Error, some
from gguf_tools.common.steps import log_step
from gguf_tools.container.parts import read_model
from gguf_tools.container.values import Metadata, value_at
from gguf_tools.runtimes.accepted import read_accepted
from gguf_tools.runtimes.jinja.renderer import prompts_of
from gguf_tools.runtimes.pre_tokenizers import PREPEND_SCHEME_KEY, runtime_names
from gguf_tools.workers.limited import ChildFailure

from ..child_process import in_child
from ..text.chunks import BUILT_IN_TEXT
from ..tokenizer import PLAIN_SENTENCEPIECE, codes
from ..tokenizer.known_texts import DISGUISE
from ..tokenizer.sample_chats import sample_chats
from ..tokenizer.stops import SUPPRESS_KEY
from ..tokenizer.vocabulary import Algorithm
from ..tokenizer.wordpiece import LOWERCASE_KEY, STRIP_ACCENTS_KEY
from . import llama
from .differences import Mismatch
from .reference import SourceReference

_KEYS = Keys.Tokenizer
_TABLES = (_KEYS.LIST, _KEYS.MERGES, _KEYS.SCORES, _KEYS.TOKEN_TYPE)
_SETTINGS = (
    *(_KEYS.PRE, _KEYS.ADD_BOS, _KEYS.ADD_EOS, _KEYS.BOS_ID, _KEYS.ADD_PREFIX, _KEYS.MODEL, PREPEND_SCHEME_KEY),
    *(LOWERCASE_KEY, STRIP_ACCENTS_KEY, _KEYS.PRECOMPILED_CHARSMAP),
)
STOP_KEYS = (_KEYS.EOS_ID, _KEYS.EOT_ID, _KEYS.EOM_ID)
_UNFORESEEN = "tokenization"  # the name for --accept of a difference that the conversion did not know of
_TOKENS_IN_A_TEXT = 8
_ORDINARY = [
    "Hello world, it's 2024 and we'll count 10, 42, 128, 256, 1234567 or 3.14159!",
    "def f(x):\n    return x**2 // 10  # comment\n\nif a<=b: print(f'{x!r}/path/')",
]
# The first two show which tokens are put around a text.
UNUSUAL_TEXTS = [
    "",
    "a",
    " one  two   three\ttabs\t\tand trailing   ",
    "lines.\n\n\nand?\r\nreturns,  \n \n end!\n\n",
    "café naïve Ångström Straße İstanbul",
    "cafe\u0301 with a decomposed accent",
    "你好，世界。こんにちは мир مرحبا",
    "안녕하세요 नमस्ते",
    "emoji 🦙🚀 ½ ²³",
    "CamelCaseWords HTTPServer DON'T They're ... ?!?! ((x)) $100 #1",
    "<s>old</s> price",
]
AWKWARD_TEXTS = (*UNUSUAL_TEXTS, *_ORDINARY)
_USER = {"role": "user", "content": " Why is the sky blue? "}
_REPLY = {"role": "assistant", "content": "Scattering.\n"}
_CONVERSATIONS = [[_USER], [_USER, _REPLY, _USER], [{"role": "system", "content": "Be brief."}, _USER]]


@dataclass(frozen=True)
class Expected:
    """What the source gives, and where llama.cpp gives something else even with a fresh conversion."""

    tokens: dict[str, list[int]]  # the source's
    shortfalls: dict[str, list[int]]  # llama.cpp's, for the ordinary texts where they differ
    chats: list[str]  # these are among the texts
    stops: set[int]  # those of a fresh conversion
    warnings: list[Diagnostic]  # the differences on unusual input, whose texts are left out of `tokens`


def chosen_pre_tokenizer(paths: Iterable[Path]) -> str | None:
    """The `--pre-tokenizer` whose difference one of the files records. The source is then converted with it too."""
    for path in paths:
        try:
            metadata = read_model(path).metadata
        except Error:  # a damaged file is reported in its turn
            continue
        accepted, name = read_accepted(metadata), value_at(metadata, _KEYS.PRE)
        if name in runtime_names() and (codes.PRE_TOKENIZER in accepted or codes.IGNORE_MERGES in accepted):
            return str(name)
        if codes.SPACE_AFTER_SPECIAL in accepted and value_at(metadata, _KEYS.MODEL) == Algorithm.SENTENCEPIECE_BPE:
            return PLAIN_SENTENCEPIECE
    return None


def expected_of(reference: SourceReference) -> Expected:
    """Tokenize the test texts with the source's tokenizer, and in llama.cpp with a fresh conversion of it."""
    log_step("Tokenizing the test texts")
    original = reference.original.metadata
    chats = [] if reference.is_encoder else _chats(original)
    paragraphs = BUILT_IN_TEXT.read_text(encoding="utf-8").split("\n\n")
    texts = [*AWKWARD_TEXTS, *map(str.strip, paragraphs), *chats]
    found = in_child(partial(llama.tokenize, reference.vocabulary_file, texts))
    fresh = dict(zip(texts, found.tokens, strict=True))
    if not reference.encode:
        return Expected(fresh, {}, chats, found.stop_tokens, [])

    source = {text: reference.encode(text) for text in texts}
    if codes.OPENING_TOKENS in _codes(reference):
        source = _wrapped_as(fresh, source)
    rows = len(value_at(original, _KEYS.LIST))
    source = {text: tokens for text, tokens in source.items() if max(tokens, default=0) < rows}  # or it cannot run
    differing = [text for text in source if source[text] != fresh[text]]
    warnings = [*_bos_in_chats(chats, original), *_further_stops(found.stop_tokens, reference)]
    if unusual := [text for text in differing if text in UNUSUAL_TEXTS]:
        share = f"{len(unusual)} of {len(UNUSUAL_TEXTS)} unusual texts: {some(f'{text!r:.60}' for text in unusual)}"
        warnings.append(minor_difference("unusual-text", unusual[0], f"llama.cpp gives other tokens for {share}."))
    return Expected(
        tokens={text: tokens for text, tokens in source.items() if text not in unusual},
        shortfalls={text: fresh[text] for text in differing if text not in unusual},
        chats=chats,
        stops=found.stop_tokens,
        warnings=warnings,
    )


def _codes(reference: SourceReference, severity: Severity | None = None) -> set[str]:
    """The codes of what a conversion of the source reports."""
    reported = reference.model.warnings if reference.model else []
    return {each.code for each in reported if severity in (None, each.severity)}


def text_of(metadata: Metadata, key: str) -> str:
    """The text of the token whose id is under this key; empty if there is none."""
    token, texts = value_at(metadata, key), value_at(metadata, _KEYS.LIST, [])
    return str(texts[token]) if isinstance(token, int) and 0 <= token < len(texts) else ""


def _chats(metadata: Metadata) -> list[str]:
    template = value_at(metadata, _KEYS.CHAT_TEMPLATE)
    if not isinstance(template, str):
        return []
    return sample_chats(template, text_of(metadata, _KEYS.BOS_ID), text_of(metadata, _KEYS.EOS_ID))


def _wrapped_as(fresh: dict[str, list[int]], source: dict[str, list[int]]) -> dict[str, list[int]]:
    """The source's tokens between those that llama.cpp puts around a text, so that other faults still show."""

    def sides(tokens: dict[str, list[int]]) -> tuple[list[int], list[int]]:
        around = tokens[""]
        count = sum(one == other for one, other in zip(around, tokens["a"], strict=False))
        return around[:count], around[count:]

    (before, after), (opening, closing) = sides(source), sides(fresh)
    return {text: [*opening, *ids[len(before) : len(ids) - len(after)], *closing] for text, ids in source.items()}


def _bos_in_chats(chats: list[str], original: Metadata) -> Iterator[Diagnostic]:
    bos = text_of(original, _KEYS.BOS_ID)
    if value_at(original, _KEYS.ADD_BOS) and not all(chat.startswith(bos) for chat in chats):
        text = (
            f"The tokenizer begins each text with {bos:.80}, and the chat template does not. llama.cpp's server adds "
            "it to chats too, as the tokenizer does with a rendered chat; transformers' apply_chat_template does not."
        )
        yield minor_difference("bos-in-chats", bos, text)
    elif value_at(original, _KEYS.ADD_BOS) and PREPEND_SCHEME_KEY in original:
        texts, kinds = value_at(original, _KEYS.LIST), value_at(original, _KEYS.TOKEN_TYPE)
        special = [text for text, kind in zip(texts, kinds, strict=True) if kind != TokenType.NORMAL]
        if not all(chat.removeprefix(bos).startswith((" ", *special)) for chat in chats):
            text = (
                f"llama.cpp's server adds a chat's first {bos:.80} itself, so the word after it gets a space, as in "
                "sentencepiece. transformers gives it none."
            )
            yield minor_difference("space-after-bos", bos, text)


def _further_stops(stops: set[int], reference: SourceReference) -> Iterator[Diagnostic]:
    original = reference.original.metadata
    further = stops - reference.stop_tokens - {value_at(original, _KEYS.EOS_ID)} - _ordinary_tokens(original)
    if further and not reference.is_encoder:
        texts = value_at(original, _KEYS.LIST)
        names = [f"{texts[token]:.80}" for token in sorted(further)]
        text = f"llama.cpp also stops at special tokens that the source's configs do not list: {some(names)}."
        yield minor_difference("further-stop-tokens", names[0], text)


def vocabulary_differences(
    path: Path, metadata: Metadata, reference: SourceReference, expected: Expected
) -> Iterator[Mismatch]:
    """How a file's tokens, stop tokens and chat templates differ. Raises `RuntimeFailure` if it does not load."""
    original = reference.original.metadata
    changed = tuple(key for key in (*_SETTINGS, *_TABLES) if metadata.get(key) != original.get(key))
    is_same_kind = _KEYS.MODEL not in changed  # llama.cpp's two kinds for SentencePiece differ on unusual texts
    wanted = dict(expected.tokens)
    if any(key in _TABLES for key in changed):
        yield from _renamed_tokens(metadata, original)
        if is_same_kind:
            wanted |= _whole_vocabulary(reference)
    found = in_child(partial(llama.tokenize, path, list(wanted)))

    texts_by_name: dict[tuple[str, ...], list[str]] = {}
    declared = _codes(reference, Severity.MAJOR)
    for text, tokens in zip(wanted, found.tokens, strict=True):
        if tokens == wanted[text]:
            continue
        causes = (*codes.OF_CHATS, *codes.OF_ANY_TEXT) if text in expected.chats else codes.OF_ANY_TEXT
        if tokens == expected.shortfalls.get(text):
            names = tuple(code for code in causes if code in declared) or (_UNFORESEEN,)
        else:  # llama.cpp tokenizes a model named Phi-3 in its own way
            names = changed or (Keys.General.NAME,)
        texts_by_name.setdefault(names, []).append(text)
    for names, wrong in texts_by_name.items():
        share = f"{len(wrong)} of {len(wanted)} texts get other tokens than in the source, such as {wrong[0]!r:.80}"
        if names[0] in (*declared, _UNFORESEEN):
            yield Mismatch(names, f"{names[0]}: {share}.", is_declared=names[0] in declared, is_of_tokens=True)
        else:
            is_fault = is_same_kind or any(text not in UNUSUAL_TEXTS for text in wrong)
            yield Mismatch(names, f"{share}. Check {some(names)}.", is_fault, is_of_tokens=True)
    if not reference.is_encoder:
        yield from _stop_differences(found.stop_tokens, reference, expected)
        yield from _suppression_differences(metadata, original)
    yield from _template_differences(metadata, original)


def _ordinary_tokens(metadata: Metadata) -> set[int]:
    """Converters differ, to no effect, in how they spell the other kinds: padding, bytes and added tokens."""
    kinds = value_at(metadata, _KEYS.TOKEN_TYPE) or []
    return {token for token, kind in enumerate(kinds) if kind == TokenType.NORMAL}


def _renamed_tokens(metadata: Metadata, original: Metadata) -> Iterator[Mismatch]:
    texts, wanted = value_at(metadata, _KEYS.LIST), value_at(original, _KEYS.LIST)
    if not isinstance(texts, list) or not wanted:
        return  # then llama.cpp does not load it
    spellings = {
        token: ([wanted[token]], [wanted[token].removesuffix(DISGUISE)]) for token in _ordinary_tokens(original)
    }
    if renamed := [token for token, right in spellings.items() if texts[token : token + 1] not in right]:
        yield Mismatch((_KEYS.LIST,), f"{_KEYS.LIST} has other texts than the source at {_listed(set(renamed))}.")


def _whole_vocabulary(reference: SourceReference) -> dict[str, list[int]]:
    """The tokens of texts that use every merge and score, where a fresh conversion and the source agree on them."""
    texts = in_child(partial(llama.spell_vocabulary, reference.vocabulary_file, _TOKENS_IN_A_TEXT))
    fresh = zip(texts, in_child(partial(llama.tokenize, reference.vocabulary_file, texts)).tokens, strict=True)
    return {text: tokens for text, tokens in fresh if not reference.encode or reference.encode(text) == tokens}


def _stop_differences(stops: set[int], reference: SourceReference, expected: Expected) -> Iterator[Mismatch]:
    original = reference.original.metadata
    kinds = value_at(original, _KEYS.TOKEN_TYPE) or []
    real = {token for token, kind in enumerate(kinds) if kind != TokenType.UNUSED}
    is_declared = codes.STOP_TOKENS in _codes(reference, Severity.MAJOR)
    if lost := (expected.stops & real) - stops:
        yield Mismatch(STOP_KEYS, f"Generation does not stop at {_listed(lost)}. Check {_KEYS.EOS_ID}.")
    if lost := (reference.stop_tokens & real) - expected.stops - stops:
        text = f"{codes.STOP_TOKENS}: generation does not stop at {_listed(lost)}, as the source's does."
        yield Mismatch((codes.STOP_TOKENS,), text, is_declared=is_declared)

    allowed = reference.stop_tokens | {value_at(original, key) for key in STOP_KEYS}
    if not reference.model or is_declared or codes.STOP_BY_TEXT in _codes(reference):
        allowed |= expected.stops
    if early := (stops - allowed) & _ordinary_tokens(original):
        texts, template = value_at(original, _KEYS.LIST), value_at(original, _KEYS.CHAT_TEMPLATE, "")
        if early := {token for token in early if token not in expected.stops or texts[token] not in template}:
            names = (*STOP_KEYS, _KEYS.LIST)
            yield Mismatch(names, f"Generation stops at the ordinary tokens {_listed(early)}. Check {some(names)}.")


def _suppression_differences(metadata: Metadata, original: Metadata) -> Iterator[Mismatch]:
    found, wanted = (value_at(keys, SUPPRESS_KEY) for keys in (metadata, original))
    if other := set(found if isinstance(found, list) else []).symmetric_difference(wanted or []):
        yield Mismatch((SUPPRESS_KEY,), f"{SUPPRESS_KEY} differs from the source's at {_listed(other)}.")


def _template_differences(metadata: Metadata, original: Metadata) -> Iterator[Mismatch]:
    for key in original:
        is_template = key == _KEYS.CHAT_TEMPLATE or key.startswith(f"{_KEYS.CHAT_TEMPLATE}.")
        if is_template and metadata.get(key) != original[key]:
            yield _template_difference(key, str(value_at(metadata, key) or ""), str(value_at(original, key)))
    template = str(value_at(metadata, _KEYS.CHAT_TEMPLATE))
    for variable, key in (("bos_token", _KEYS.BOS_ID), ("eos_token", _KEYS.EOS_ID)):
        token, wanted = value_at(metadata, key), value_at(original, key)
        if variable in template and token != wanted:
            yield Mismatch((key,), f"{key} is {token}, where the source gives {wanted}, and the chat template uses it.")


def _template_difference(key: str, template: str, expected: str) -> Mismatch:
    """Templates may differ in their text, as long as they give the same prompts."""
    try:
        prompts, expected_prompts = (prompts_of(each, _CONVERSATIONS) for each in (template, expected))
    except ChildFailure as failure:
        return Mismatch((key,), f"{key} cannot be rendered: {failure}.")
    for prompt, right in zip(prompts, expected_prompts, strict=True):
        if prompt != right:
            return Mismatch((key,), f"{key} gives {prompt!r:.100}, where the source's gives {right!r:.100}.")
    return Mismatch((key,), f"{key} is not the source's, but gives its prompts for plain chats.", is_fault=False)


def _listed(tokens: set[int]) -> str:
    return some(map(str, sorted(tokens)))
