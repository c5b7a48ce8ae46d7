"""Compare a file's keys and a sample of each tensor with the source's.

Short text hides some faults: one wrong scale in a deep model, or RoPE scaling that only long prompts use.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gguf_tools.codecs.coding import can_decode
from gguf_tools.common.arrays import Floats
from gguf_tools.container.parts import GgufModel
from gguf_tools.container.types import GgmlType
from gguf_tools.container.values import Metadata
from gguf_tools.runtimes.architectures import architecture_name
from gguf_tools.tensors.from_gguf import sources_of
from gguf_tools.tensors.operations import take
from gguf_tools.tensors.sources import Source

_ROWS = 16
_ROPE_KEYS = ("rope.freq_base", "rope.scaling.type", "rope.scaling.factor")


@dataclass(frozen=True)
class Findings:
    problems: list[str]
    suspects: list[str]
    squared_error: float  # relative, averaged over all weights, and no more than their types explain


def sources_with_scales(model: GgufModel) -> dict[str, Source]:
    """Scales stay tensors of their own, which `_sample` applies."""
    return {name: source for name, source in sources_of(*model.parts).items() if can_decode(source.packing.type)}


def compare_structure(model: GgufModel, metadata: Metadata, tensors: Mapping[str, Source]) -> Findings:
    architecture, theirs = architecture_name(metadata), sources_with_scales(model)
    problems, ranked, total, weights = [], [], 0.0, 0
    for name, expected in tensors.items():
        found = theirs.get(name)
        if found is None and name.startswith("rope_f"):
            problems.append(f"{name} is missing, so the RoPE scaling is dropped.")
        # With no RoPE, Q and K may share any order of rows.
        is_free = str(architecture).startswith("nemotron_h") and re.search(r"attn_[qk]\.", name)
        if found is None or is_free or name.endswith("scale") or not math.prod(expected.shape):
            continue
        if (found.rows, found.row_length) != (expected.rows, expected.row_length):
            problems.append(f"{name} has the shape {list(found.shape)}, where the source gives {list(expected.shape)}.")
            continue
        usual = _usual_error(model.tensors[name].type)
        error, gain = _error_and_gain(
            _sample(name, theirs, expected.matrix_rows), _sample(name, tensors, expected.matrix_rows)
        )
        total, weights = total + min(error, usual) ** 2 * math.prod(found.shape), weights + math.prod(found.shape)
        if not abs(gain - 1) <= 0.05 + usual:
            cause = "its rows may be in another order" if abs(gain) < 0.25 else "its scale may be wrong"
            problems.append(f"{name} is not the source's: it holds {gain:.2f} times those values, so {cause}.")
        if not error <= 3 * usual + 1e-3:
            ranked.append((error, f"{name} (relative error {error:.2g})"))
    keys = _differing_keys(model.metadata, metadata, f"{architecture}.")
    problems += [f"{text}." for key, text in keys.items() if key.removeprefix(f"{architecture}.") in _ROPE_KEYS]
    suspects = [text for _, text in sorted(ranked, reverse=True)[:5]] + list(keys.values())[:5]
    return Findings(problems, suspects, total / max(weights, 1))


def _usual_error(kind: GgmlType) -> float:
    """The relative RMS error of rounding to a type: it halves with each bit. FP4 and FP8 spend theirs less well."""
    bits = 8 * kind.size / kind.block
    return 0.13 if kind.is_fp4 else 0.03 if bits == 8 else min(2.1 * 2.0**-bits, 0.6) if bits < 16 else 0.002


def _sample(name: str, tensors: Mapping[str, Source], height: int) -> Floats:
    """Some rows of each matrix, as [matrix, values]."""
    source = tensors[name]
    if len(source.shape) < 2 or source.matrix_rows != height:
        return source.floats(0, source.rows).reshape(1, -1)
    rows = np.sort(np.random.default_rng(0).choice(height, min(_ROWS, height), replace=False))
    picked = take(source, -2, rows)
    with np.errstate(all="ignore"):
        values = picked.floats(0, picked.rows).reshape(picked.rows // len(rows), -1)
        scale = tensors.get(name.removesuffix(".weight") + ".scale")
        if scale and name.endswith(".weight") and math.prod(scale.shape) == len(values):
            values *= scale.floats(0, scale.rows).reshape(-1, 1)
    return values


def _error_and_gain(found: Floats, expected: Floats) -> tuple[float, float]:
    """The relative error, and the factor that best turns the expected into the found, in the matrix that is worst."""
    ours, theirs = found.astype(np.float64).reshape(expected.shape), expected.astype(np.float64)
    sizes = (theirs**2).sum(1)
    with np.errstate(all="ignore"):
        gains = np.where(sizes > 1e-10 * theirs.shape[1], (ours * theirs).sum(1) / sizes, 1)
        error = math.sqrt(((ours - theirs) ** 2).sum() / max(sizes.sum(), 1e-30))
    return error, float(gains[np.argmax(abs(gains - 1))])


def _differing_keys(found: Metadata, expected: Metadata, prefix: str) -> dict[str, str]:
    texts = {}
    for key in {**expected, **found}:
        if key.startswith(prefix) or key == "tokenizer.ggml.pre":
            ours, theirs = (it[key].decode() if key in it else None for it in (found, expected))
            is_idle = key.endswith(("rope.scaling.type", "rope.scaling.factor")) and {ours, theirs} <= {
                None,
                "none",
                1.0,
            }
            is_close = (
                isinstance(ours, float) and isinstance(theirs, float) and math.isclose(ours, theirs, rel_tol=1e-4)
            )
            if ours != theirs and not is_idle and not is_close and (theirs is not None or "rope.scaling" in key):
                texts[key] = (
                    f"{key} is {'missing' if ours is None else repr(ours):.60}, where the source gives {theirs!r:.60}"
                )
    return texts
