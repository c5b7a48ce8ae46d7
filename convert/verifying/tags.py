"""Compare a file's activation precision tags with the source's. A listed tag is a choice; an absent one may be lost."""

from collections.abc import Iterator, Mapping

from gguf_tools.common.errors import some
from gguf_tools.container.types import MXFP4
from gguf_tools.runtimes.precision import PREC_A4_KEY

from .differences import Mismatch
from .distances import Distance
from .pairing import Pair


def tag_differences(
    pairs: Mapping[str, Pair], measured: Mapping[str, Distance], *, file_has_tags: bool
) -> Iterator[Mismatch]:
    """The FP4 weights that do not get the source's activations. One that was encoded anew is W4A8 unless chosen."""
    allowed, barred, untagged, new_and_untagged = list[str](), list[str](), list[str](), list[str]()
    for name, pair in pairs.items():
        found, is_copy = pair.found, measured[name].has_same_blocks
        if not (found.type and found.type.is_fp4) or found.a4 == (is_copy and pair.expected.a4):
            continue
        if found.has_tag:
            (allowed if found.a4 else barred).append(name)
        elif not is_copy:  # llama-quantize writes no tags
            new_and_untagged.append(name)
        elif found.type == MXFP4 and not file_has_tags:  # as llama.cpp's converter writes gpt-oss
            untagged.append(name)
        else:
            text = f"{name} may use 4-bit activations, which the source was not calibrated for, and has no tag."
            yield Mismatch((PREC_A4_KEY, name), text)
    if allowed:
        text = f"The file's tags allow 4-bit activations in {some(allowed, 2)}."
        yield Mismatch((PREC_A4_KEY, *allowed), text, is_chosen=True)
    if barred:
        text = f"The file's tags hold {some(barred, 2)} to W4A8, where the source has 4-bit activations."
        yield Mismatch((PREC_A4_KEY, *barred), text, is_chosen=True)
    if untagged:
        text = "The file has no activation precision tags, so its MXFP4 weights get 4-bit activations on Blackwell."
        yield Mismatch((PREC_A4_KEY,), text, is_fault=False)
    if new_and_untagged:
        text = f"With no tag, {some(new_and_untagged, 2)} get 4-bit activations on Blackwell. See --activations."
        yield Mismatch((PREC_A4_KEY, *new_and_untagged), text, is_fault=False)
