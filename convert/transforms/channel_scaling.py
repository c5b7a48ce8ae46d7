"""Channel scaling: multiply a column of weights by s, and divide the norm weight or the row that feeds it.

AWQ (Lin et al., 2023, arXiv:2306.00978) and SmoothQuant (Xiao et al., 2022, arXiv:2211.10438). Columns that matter get
finer steps, and the outliers of the input shrink, which helps where llama.cpp rounds that. Here s = (h / w²)^p, from
the column's importance h and mean square w². It is a power of two, so that no float is rounded.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gguf_tools.common.arrays import Floats
from gguf_tools.planning.model_spec import ModelSpec
from gguf_tools.runtimes.transform_record import Exponents, Scaling
from gguf_tools.tensors.names import without_layer
from gguf_tools.tensors.sources import Source

from ..mapping.builder import Feed
from ..mapping.feeds import ATTENTION

# From a weight's name to the mean squared input of each of its columns, as [matrices, columns], in any unit.
ImportanceOf: TypeAlias = Callable[[str], Floats | None]
_Doubles: TypeAlias = NDArray[np.float64]


class Powers(NamedTuple):
    """p, for the input of attention, for that of its output projection, and for any other."""

    attention: float
    attention_output: float
    other: float


# By the output error of layers of SmolLM2-1.7B, with llama.cpp's rounding of their inputs. GPTQ and a rotation even out
# the columns themselves, so that the first powers overshoot, by 3 to 8% of the error in Granite's experts. 4-bit
# inputs gain more by them than that.
POWERS = Powers(attention=0.2, attention_output=0.1, other=0.15)
POWERS_BEFORE_GPTQ = Powers(attention=0.15, attention_output=0, other=0.1)
POWERS_BEFORE_ROTATION = Powers(attention=0.1, attention_output=0, other=0.1)
# The least and the greatest exponent. A norm is F32, but a matrix's rows must stay within reach of F16 block scales.
_AFTER_A_NORM, _AFTER_A_MATRIX = (-3, 5), (-2, 3)
_RUNS, _ROWS_IN_A_RUN = 4, 32  # the sample that gives w²
# Past this many channels the experts' own are left alone, which keeps the file's record of them to a few megabytes.
_MOST_EXPERT_CHANNELS = 1 << 23


def scalable(feeds: Iterable[Feed], spec: ModelSpec, held: Container[str]) -> list[Feed]:
    """The feeds that reach a weight, and have none of the tensors that are `held` as they are."""
    free = [
        feed
        for feed in feeds
        if all(name in spec.defaults and name not in held for name in (*feed.producers, *feed.consumers))
        and any(name in spec.weights for name in feed.consumers)
    ]
    experts = [_experts(feed, spec) for feed in free]
    channels = sum(count * len(feed.outputs) for feed, count in zip(free, experts, strict=True) if count > 1)
    return [feed for feed, count in zip(free, experts, strict=True) if count == 1 or channels <= _MOST_EXPERT_CHANNELS]


def scalings_for(
    feeds: Sequence[Feed], spec: ModelSpec, importance: ImportanceOf | None, powers: Powers
) -> dict[str, Scaling]:
    """The exponents of each tensor that changes. With no `importance`, nothing is read, and they only stand in."""
    columns: dict[str, Exponents] = {}
    rows: dict[str, Exponents] = {}
    for feed in feeds:
        shape = _experts(feed, spec), len(feed.outputs)
        exponents = _exponents(feed, spec, importance, powers) if importance else np.ones(shape, np.int8)
        if exponents is None or not exponents.any():
            continue
        columns |= dict.fromkeys(feed.consumers, exponents[:, feed.channels - feed.outputs.start])
        for name in feed.producers:
            source = spec.defaults[name].source
            is_matrix = name == feed.producers[0] and len(source.shape) > 1
            own = np.zeros((len(exponents), source.matrix_rows if is_matrix else source.row_length), np.int8)
            own[:, feed.outputs.start : feed.outputs.stop] = -exponents
            (rows if is_matrix else columns)[name] = own
    names = [name for name in spec.defaults if name in columns or name in rows]
    return {name: Scaling(columns.get(name), rows.get(name)) for name in names}


def _experts(feed: Feed, spec: ModelSpec) -> int:
    """How many matrices feed one each. A norm feeds all experts alike."""
    return spec.defaults[feed.producers[0]].source.matrices


def _exponents(feed: Feed, spec: ModelSpec, importance: ImportanceOf, powers: Powers) -> Exponents | None:
    """log2(s), as [experts, outputs]. None if the importance of no consumer is known."""
    sources = {name: spec.weights[name].source for name in feed.consumers if name in spec.weights}
    known = [values for name in sources if (values := importance(name)) is not None and values.any()]
    if not known:
        return None
    by_expert = _experts(feed, spec) > 1
    sums = min(known, key=len).astype(np.float64)  # a dense weight has seen every token
    inputs = _by_output(feed, sums if by_expert else sums.sum(0, keepdims=True))
    with np.errstate(all="ignore"):  # a job reports NaN
        weights = _by_output(feed, _mean_squares(sources, by_expert))
        logs = np.log2(inputs / weights)
        headroom = np.floor(np.log2(inputs.max(1, keepdims=True) / inputs) / 2)
    modules = {without_layer(name).removesuffix(".weight") for name in sources}
    power = powers.attention_output if "attn_output" in modules else powers.other
    centered = np.zeros_like(logs)  # a channel that is never used stays as it is
    for expert, is_used in enumerate(np.isfinite(logs)):
        if is_used.any():
            centered[expert, is_used] = logs[expert, is_used] - np.median(logs[expert, is_used])
    exponents = np.rint((powers.attention if modules.intersection(ATTENTION) else power) * centered)
    # No input grows past the largest that there was, so that F16 activations and caches hold what they did.
    exponents = np.fmax(exponents, -headroom)
    is_norm = len(spec.defaults[feed.producers[0]].source.shape) == 1
    return np.asarray(np.clip(exponents, *(_AFTER_A_NORM if is_norm else _AFTER_A_MATRIX)), np.int8)


def _by_output(feed: Feed, by_column: _Doubles) -> _Doubles:
    """The mean over the columns that read each output."""
    means: _Doubles = by_column.reshape(len(by_column), feed.heads, feed.repeats, -1).mean(2)
    return means.reshape(len(by_column), -1)


def _mean_squares(sources: Mapping[str, Source], by_expert: bool) -> _Doubles:
    """w² of the weights together, in any unit. Each counts by its rows, whatever the size of its values."""
    total = np.zeros((1, 1))
    for source in sources.values():
        if by_expert:
            tops = range(0, source.rows, source.matrix_rows)
            squares = np.stack([_of_rows(source, top, top + source.matrix_rows) for top in tops])
        else:
            tops = range(0, source.rows, max(source.rows // _RUNS, _ROWS_IN_A_RUN))
            squares = np.mean([_of_rows(source, top, source.rows) for top in tops[:_RUNS]], axis=0, keepdims=True)
        total = total + source.rows * np.nan_to_num(squares / squares.mean(1, keepdims=True))
    return total


def _of_rows(source: Source, start: int, end: int) -> _Doubles:
    rows = source.floats(start, min(start + _ROWS_IN_A_RUN, end))
    return np.asarray(np.square(rows, dtype=np.float64).mean(0))
