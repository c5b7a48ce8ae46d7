"""Compare a file's keys and a sample of each tensor with the source's.

Short text hides some faults: one wrong scale in a deep model, or RoPE scaling that only long prompts use.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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
_MOST_SUSPECTS = 5  # of tensors, and again of keys
_ROPE_KEYS = ("rope.freq_base", "rope.scaling.type", "rope.scaling.factor")


@dataclass(frozen=True)
class Findings:
    """`problems` fail a file. `suspects` only help to explain a failure, and come worst first."""

    problems: list[str]
    suspects: list[str]
    squared_error: float  # relative, averaged over all weights, and no more than their types explain


def sources_with_scales(model: GgufModel) -> dict[str, Source]:
    """The tensors of a file that can be decoded. Global scales stay tensors of their own."""
    return {name: source for name, source in sources_of(*model.parts).items() if can_decode(source.packing.type)}


def compare_structure(model: GgufModel, metadata: Metadata, tensors: Mapping[str, Source]) -> Findings:
    """Compare a file with the `metadata` and `tensors` that its source gives. Neither model is run."""
    architecture = architecture_name(metadata)
    in_file = sources_with_scales(model)
    problems = []
    far_off: list[tuple[float, str]] = []
    squared_error_sum, weight_count = 0.0, 0
    for name, expected in tensors.items():
        found = in_file.get(name)
        if found is None:
            if name.startswith("rope_f"):
                problems.append(f"{name} is missing, so the RoPE scaling is dropped.")
            continue
        if not _is_comparable(name, expected, architecture):
            continue
        if (found.rows, found.row_length) != (expected.rows, expected.row_length):
            problems.append(f"{name} has the shape {list(found.shape)}, where the source gives {list(expected.shape)}.")
            continue

        height = expected.matrix_rows
        error, gain = _error_and_gain(_sample(name, in_file, height), _sample(name, tensors, height))
        usual = _usual_error(model.tensors[name].type)
        size = math.prod(found.shape)
        squared_error_sum += min(error, usual) ** 2 * size
        weight_count += size
        # Both tests are negated so that NaN fails them.
        if not abs(gain - 1) <= 0.05 + usual:
            cause = "its rows may be in another order" if abs(gain) < 0.25 else "its scale may be wrong"
            problems.append(f"{name} is not the source's: it holds {gain:.2f} times those values, so {cause}.")
        if not error <= 3 * usual + 1e-3:
            far_off.append((error, f"{name} (relative error {error:.2g})"))

    keys = _differing_keys(model.metadata, metadata, f"{architecture}.")
    problems += [f"{text}." for key, text in keys.items() if key.removeprefix(f"{architecture}.") in _ROPE_KEYS]
    worst_tensors = [text for _, text in sorted(far_off, reverse=True)]
    suspects = worst_tensors[:_MOST_SUSPECTS] + list(keys.values())[:_MOST_SUSPECTS]
    return Findings(problems, suspects, squared_error_sum / max(weight_count, 1))


def _is_comparable(name: str, expected: Source, architecture: str | None) -> bool:
    if name.endswith("scale"):  # it is compared as part of its weight
        return False
    if str(architecture).startswith("nemotron_h") and re.search(r"attn_[qk]\.", name):
        return False  # with no RoPE, Q and K may share any order of rows
    return math.prod(expected.shape) > 0


def _usual_error(kind: GgmlType) -> float:
    """The relative RMS error of rounding to a type: it halves with each bit. FP4 and FP8 spend theirs less well."""
    bits = 8 * kind.size / kind.block
    if kind.is_fp4:
        return 0.13
    if bits == 8:  # FP8; Q8_0 has 8.5
        return 0.03
    if bits >= 16:
        return 0.002
    return min(2.1 * 2.0**-bits, 0.6)


def _sample(name: str, tensors: Mapping[str, Source], height: int) -> Floats:
    """Some rows of each matrix, times its global scale, as [matrix, values]. Other shapes are read whole."""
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
    actual = found.astype(np.float64).reshape(expected.shape)
    wanted = expected.astype(np.float64)
    squared_norms = (wanted**2).sum(1)
    is_nonzero = squared_norms > 1e-10 * wanted.shape[1]
    with np.errstate(all="ignore"):
        gains = np.where(is_nonzero, (actual * wanted).sum(1) / squared_norms, 1)
        error = math.sqrt(((actual - wanted) ** 2).sum() / max(squared_norms.sum(), 1e-30))
    worst = np.argmax(abs(gains - 1))
    return error, float(gains[worst])


def _differing_keys(found: Metadata, expected: Metadata, prefix: str) -> dict[str, str]:
    """A description of each difference in the architecture's keys and the pre-tokenizer, by key."""
    texts = {}
    for key in {**expected, **found}:
        if not key.startswith(prefix) and key != "tokenizer.ggml.pre":
            continue
        actual = found[key].decode() if key in found else None
        wanted = expected[key].decode() if key in expected else None
        if not _means_the_same(key, actual, wanted):
            shown = "missing" if actual is None else repr(actual)
            texts[key] = f"{key} is {shown:.60}, where the source gives {wanted!r:.60}"
    return texts


def _means_the_same(key: str, actual: Any, wanted: Any) -> bool:
    if actual == wanted:
        return True
    if isinstance(actual, float) and isinstance(wanted, float) and math.isclose(actual, wanted, rel_tol=1e-4):
        return True
    if key.endswith(("rope.scaling.type", "rope.scaling.factor")):
        no_scaling = (None, "none", 1.0)
        return actual in no_scaling and wanted in no_scaling
    # Other converters write keys that we leave out. That matters only if they scale RoPE.
    return wanted is None and "rope.scaling" not in key
