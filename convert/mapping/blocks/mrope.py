"""M-RoPE, which divides a head's rotated pairs among time, height and width. In text the three positions are equal."""

import math

from gguf_tools.common.diagnostics import major_difference

from ..builder import Model
from ..config import Decoder
from .rope import rope_of

_AXES = 3
# In radians for each token. Qwen3-VL's own sections leave llama.cpp two pairs that are slower than this.
_NEGLIGIBLE_FREQUENCY = 1e-5


def set_sections(model: Model, config: Decoder, default: list[int]) -> None:
    """Write sections that follow one another. `default` is transformers', for a config that states none."""
    sections = _stated(model, config, default)
    fits = sum(sections) <= config.head_size and sections[0] > 0 and sections[1] > 0
    model.require(fits, f"mrope_section {sections} in heads of {config.head_size}")
    _write(model, sections)


def set_interleaved_sections(model: Model, config: Decoder, default: list[int]) -> None:
    """Write sections that take turns, evened out if llama.cpp would otherwise leave pairs unrotated in text."""
    sections = _stated(model, config, default)
    rope = rope_of(config)
    pairs = rope.dimensions(config.head_size) // 2
    fits = 0 < sum(sections) <= config.head_size
    if not fits or _fastest_unrotated(sections, pairs, rope.rope_theta) > _NEGLIGIBLE_FREQUENCY:
        even = [math.ceil(pairs / _AXES)] * _AXES
        text = (
            f"llama.cpp cannot follow mrope_section {sections}, so the text model's file has {even}. Text is computed "
            "exactly, but the positions within an image are not."
        )
        model.image_differences.append(major_difference("mrope-sections", "mrope_section", text))
        sections = even
    _write(model, sections)


def _fastest_unrotated(sections: list[int], pairs: int, theta: float) -> float:
    """A pair whose turn comes after its section has run out gets time in transformers, and no position in llama.cpp."""
    for pair in range(pairs):
        turn, axis = divmod(pair % sum(sections), _AXES)
        if turn >= sections[axis]:
            return math.pow(theta, -pair / pairs)
    return 0.0


def _stated(model: Model, config: Decoder, default: list[int]) -> list[int]:
    sections = rope_of(config).mrope_section or default
    model.require(not any(sections[_AXES:]), "a fourth mrope_section")
    return [*sections, 0, 0][:_AXES]


def _write(model: Model, sections: list[int]) -> None:
    model.set({"rope.dimension_sections": [*sections, 0]})  # llama.cpp takes exactly four
