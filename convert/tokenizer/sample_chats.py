"""Ordinary chats, on which a tokenizer is compared with llama.cpp's."""

from gguf_tools.runtimes.jinja.renderer import prompts_of
from gguf_tools.workers.limited import ChildFailure

_TURNS = [
    {"role": "user", "content": "Why is the sky blue?"},
    {"role": "assistant", "content": "Air scatters blue light more than red.\n\nThat is Rayleigh scattering."},
    {"role": "user", "content": "And at sunset?"},
]
CONVERSATIONS = [_TURNS, [{"role": "system", "content": "You answer in 2 sentences."}, *_TURNS]]


def sample_chats(template: str, bos: str, eos: str) -> list[str]:
    """A chat of several turns, with and without a system message, as far as the template renders them."""
    try:
        prompts = prompts_of(template, CONVERSATIONS, bos, eos)
    except ChildFailure:
        return []
    return [prompt for prompt in prompts if _TURNS[-1]["content"] in prompt]
