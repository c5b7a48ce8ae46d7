"""Compare tokenization, stop tokens and the chat template."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gguf_tools.common.errors import some
from gguf_tools.container.values import Metadata

from ..chunks import BUILT_IN_TEXT
from . import llama, templates
from .reference import Reference
from .runtime import RuntimeFailure, in_child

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
    template: str | None
    problems: list[str]
    warnings: list[str]


def expected_of(reference: Reference) -> Expected:
    """Tokenize the test texts with the source's tokenizer, and in llama.cpp with a fresh conversion of it."""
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
    return Expected(agreed, fresh.stop_tokens, _template(reference.metadata), problems, warnings)


def vocabulary_problems(path: Path, metadata: Metadata, expected: Expected) -> list[str]:
    """How a file's tokens, stop tokens and chat template differ. Raises `RuntimeFailure` if it does not load."""
    texts = list(expected.tokens)
    found = in_child(partial(llama.tokenize, path, texts))
    problems = list(expected.problems)
    if wrong := [text for text, tokens in zip(texts, found.tokens, strict=True) if tokens != expected.tokens[text]]:
        problems.append(
            f"{len(wrong)} of {len(texts)} texts get other tokens than in the source, such as {wrong[0]!r:.80}. "
            "Check tokenizer.ggml.pre and tokenizer.ggml.add_bos_token."
        )
    if lost := expected.stops - found.stop_tokens:
        problems.append(f"Generation does not stop at {_listed(lost)}. Check tokenizer.ggml.eos_token_id.")
    if problem := _template_problem(_template(metadata), expected.template):
        problems.append(problem)
    return problems


def _template_problem(template: str | None, expected: str | None) -> str | None:
    """Templates may differ in their text, as long as they give the same prompts."""
    if expected is None or template == expected:
        return None
    try:
        prompts, expected_prompts = _prompts(template or ""), _prompts(expected)
    except RuntimeFailure as failure:
        return f"tokenizer.chat_template cannot be rendered: {failure}."
    for prompt, right in zip(prompts, expected_prompts, strict=True):
        if prompt != right:
            return f"tokenizer.chat_template gives {prompt!r:.100}, where the source's gives {right!r:.100}."
    return None


def _prompts(template: str) -> list[str]:
    return in_child(partial(templates.render, template, _CONVERSATIONS), timeout=_TEMPLATE_SECONDS)


def _template(metadata: Metadata) -> str | None:
    stated = metadata.get("tokenizer.chat_template")
    return None if stated is None else str(stated.decode())


def _listed(tokens: set[int]) -> str:
    return some(map(str, sorted(tokens)))
