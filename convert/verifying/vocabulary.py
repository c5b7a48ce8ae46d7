"""Compare tokenization, stop tokens and the chat template."""

from dataclasses import dataclass
from pathlib import Path

from gguf_tools.common.errors import some
from gguf_tools.container.values import Metadata

from ..chunks import BUILT_IN_TEXT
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
_USER, _REPLY = {"role": "user", "content": " Why is the sky blue? "}, {"role": "assistant", "content": "Scattering.\n"}
_CONVERSATIONS = [[_USER], [_USER, _REPLY, _USER], [{"role": "system", "content": "Be brief."}, _USER]]
_TEMPLATE_SECONDS = 30


@dataclass(frozen=True)
class Expected:
    """Where even a fresh conversion differs from the source, llama.cpp falls short, and a file is not to blame."""

    tokens: dict[str, list[int]]
    stops: set[int]
    template: str | None
    problems: list[str]
    warnings: list[str]


def expected_of(reference: Reference) -> Expected:
    texts = [*_AWKWARD, *BUILT_IN_TEXT.read_text(encoding="utf-8").split("\n\n")]
    fresh, stops = in_child("vocabulary", reference.vocabulary_file, texts)
    own = list(map(reference.encode, texts)) if reference.encode else fresh
    agreed = {text: tokens for text, tokens, theirs in zip(texts, fresh, own, strict=True) if tokens == theirs}
    problems: list[str] = []
    warnings: list[str] = []
    if differing := [text for text in texts if text not in agreed]:
        share = f"{len(differing)} of {len(texts)} texts, such as {differing[0]!r:.80}"
        note = f"llama.cpp cannot match the source's tokenizer on {share}."
        (problems if len(differing) > len(texts) // 2 else warnings).append(note)
    if lost := reference.stop_tokens - stops:
        warnings.append(f"llama.cpp cannot stop at the source's tokens {some(map(str, sorted(lost)))}.")
    return Expected(agreed, stops, _template(reference.metadata), problems, warnings)


def _template(metadata: Metadata) -> str | None:
    return str(metadata["tokenizer.chat_template"].decode()) if "tokenizer.chat_template" in metadata else None


def vocabulary_problems(path: Path, metadata: Metadata, expected: Expected) -> list[str]:
    tokens, stops = in_child("vocabulary", path, list(expected.tokens))
    problems = list(expected.problems)
    if wrong := [text for text, found in zip(expected.tokens, tokens, strict=True) if found != expected.tokens[text]]:
        problems.append(
            f"{len(wrong)} of {len(tokens)} texts get other tokens than in the source, such as {wrong[0]!r:.80}. "
            "Check tokenizer.ggml.pre and tokenizer.ggml.add_bos_token."
        )
    if lost := expected.stops - stops:
        problems.append(
            f"Generation does not stop at {some(map(str, sorted(lost)))}. Check tokenizer.ggml.eos_token_id."
        )
    template = _template(metadata)
    if expected.template is not None and template != expected.template:
        try:
            ours, theirs = (
                in_child("rendered", it or "", _CONVERSATIONS, timeout=_TEMPLATE_SECONDS)
                for it in (template, expected.template)
            )
        except RuntimeFailure as failure:
            return [*problems, f"tokenizer.chat_template cannot be rendered: {failure}."]
        differing = (
            f"{mine!r:.100}, where the source's gives {right!r:.100}"
            for mine, right in zip(ours, theirs, strict=True)
            if mine != right
        )
        problems += [f"tokenizer.chat_template gives {text}." for text in differing][:1]
    return problems
