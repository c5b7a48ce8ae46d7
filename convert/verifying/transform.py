"""Replay a file's recorded transform on the source's tensors, so that the two can be compared.

They are compared as the file holds them, since that is where they were rounded: a type bounds the error of a scaled or
rotated row as of any other, but not what is left of that error once the transform is undone.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from gguf_tools.common.errors import Error, some
from gguf_tools.container.values import Metadata
from gguf_tools.planning.model_spec import ModelSpec
from gguf_tools.planning.plan import kept
from gguf_tools.runtimes.hadamard import is_folded
from gguf_tools.runtimes.transform_record import KEY_PREFIX, Exponents, Scaling, TransformRecord, read_record, replay
from gguf_tools.tensors.names import FUSED, in_other_layouts, layer_of, without_layer

from ..mapping.builder import Feed
from ..transforms.gguf_feeds import feeds_of
from .contents import Tensor
from .differences import Mismatch
from .pairing import Pair

RECORD_KEY = KEY_PREFIX + "steps"


def replayed(
    found: Metadata, expected: Metadata, pairs: dict[str, Pair]
) -> tuple[Metadata, dict[str, Pair], TransformRecord]:
    """The source's keys and its side of each pair as the file's record has them, and what of the record that took.

    A source that is a GGUF file may have had some of it done already. Raises `Error` if the record does not lead from
    the source to the file.
    """
    record, done = read_record(found) or TransformRecord(), read_record(expected) or TransformRecord()
    scalings, scaled = _by_pair(record.scalings, pairs), _by_pair(done.scalings, pairs)
    if scaled or is_folded(expected):  # nothing is scaled twice, or once it is rotated
        if wrong := _unequal(scalings, scaled):
            raise Error(
                f"The source is transformed itself, and the file does not have its scales in {some(wrong, 3)}. "
                "Give the untransformed model as the source."
            )
        scalings = {}
    folding = None if is_folded(expected) else record.folding
    if folding:
        # Our transform leaves the order of a delta net's heads alone.
        expected = expected | replace(folding, has_grouped_values=False).keys()
        folding = replace(folding, weights=tuple(part for it in folding.weights for part in parts_of(it, pairs)))
    to_do = TransformRecord(scalings, folding)
    sources = replay(to_do, {name: pair.expected.source for name, pair in pairs.items()})
    blocks = dict.fromkeys(folding.tensors, folding.rotation.block_size) if folding else {}
    changed = {
        name: Pair(pair.found, replace(pair.expected, source=sources[name]), blocks.get(name, 1))
        for name, pair in pairs.items()
        if sources[name] is not pair.expected.source
    }
    return expected, pairs | changed, to_do


def scale_differences(
    scalings: Mapping[str, Scaling], balanced: Mapping[str, Scaling], pairs: Mapping[str, Pair], *, is_complete: bool
) -> Iterator[Mismatch]:
    """Hold the scales against those that are `balanced`. One channel in thousands is too little for the divergence.

    If the feeds that those came from are not known to be complete, a scale that none of them has is only a warning.
    """
    balanced = _by_pair(balanced, pairs)
    wrong, unknown = _unequal(scalings, balanced), []
    if not is_complete:
        known = {name: _where_known(it, balanced.get(name, Scaling())) for name, it in scalings.items()}
        wrong, unknown = _unequal(known, balanced), _unequal(known, scalings)
    if wrong:
        text = f"The recorded channel scales change what the model computes: they do not cancel in {some(wrong, 3)}."
        yield Mismatch((RECORD_KEY, *wrong), text)
    if unknown:
        text = (
            f"A GGUF source does not tell whether the channel scales of {some(unknown, 3)} cancel, so only the "
            "divergence tests that. A checkpoint would tell."
        )
        yield Mismatch((RECORD_KEY, *unknown), text, is_fault=False)


def balanced_scalings(
    scalings: Mapping[str, Scaling], feeds: Iterable[Feed], tensors: Mapping[str, Tensor]
) -> dict[str, Scaling]:
    """What each feed's tensors must have, given the scales of one of its consumers. `tensors` are the source's.

    An output is divided by just what all the columns that read it are multiplied by.
    """
    balanced: dict[str, Scaling] = {}
    for feed in feeds:
        readers = [scalings.get(it, Scaling()) for name in feed.consumers for it in (name, *in_other_layouts(name))]
        found = (it.columns for it in readers if it.columns is not None and it.columns.shape[1] == len(feed.channels))
        columns, producer = _or_zero(next(found, None)), tensors[feed.producers[0]].source
        if len(columns) != producer.matrices:  # a norm feeds all experts alike
            columns = columns[:1]
        is_norm = len(producer.shape) == 1
        outputs = np.zeros((len(columns), producer.row_length if is_norm else producer.matrix_rows), np.int8)
        outputs[:, feed.channels] = columns
        for name in feed.consumers:
            balanced[name] = replace(balanced.get(name, Scaling()), columns=outputs[:, feed.channels])
        for name in feed.producers:
            own = balanced.get(name, Scaling())
            is_vector = is_norm or name.endswith(".bias")
            balanced[name] = replace(own, columns=-outputs) if is_vector else replace(own, rows=-outputs)
    return balanced


def feeds_in_file(metadata: Metadata, tensors: Mapping[str, Tensor]) -> tuple[Feed, ...]:
    """Those feeds of a GGUF source that its names and shapes make sure of."""
    return feeds_of(ModelSpec(metadata, [kept(name, tensor.source) for name, tensor in tensors.items()], {}))


def _where_known(scaling: Scaling, known: Scaling) -> Scaling:
    return Scaling(None if known.columns is None else scaling.columns, None if known.rows is None else scaling.rows)


def parts_of(name: str, pairs: Mapping[str, Pair]) -> list[str]:
    """The pairs that a tensor is compared as: itself, or its parts if only one side has it fused."""
    module, _, suffix = without_layer(name).rpartition(".")
    parts = [f"blk.{layer_of(name)}.{part}.{suffix}" for part in FUSED.get(module, ())]
    return [name] if name in pairs else parts if all(part in pairs for part in parts) else []


def _by_pair(scalings: Mapping[str, Scaling], pairs: Mapping[str, Pair]) -> dict[str, Scaling]:
    """Scalings under the names of the pairs. That of a fused tensor is cut up as its outputs are."""
    result = {}
    for name, scaling in scalings.items():
        if name in pairs:
            result[name] = scaling
            continue
        start, is_bias = 0, name.endswith(".bias")
        for part in parts_of(name, pairs):
            source = pairs[part].found.source
            own = slice(start, start := start + (source.row_length if is_bias else source.matrix_rows))
            columns = scaling.columns[:, own] if is_bias and scaling.columns is not None else scaling.columns
            result[part] = Scaling(columns, scaling.rows if is_bias or scaling.rows is None else scaling.rows[:, own])
    return result


def _unequal(first: Mapping[str, Scaling], second: Mapping[str, Scaling]) -> list[str]:
    both = {name: (first.get(name, Scaling()), second.get(name, Scaling())) for name in {**first, **second}}
    return [name for name, (a, b) in both.items() if not (_same(a.columns, b.columns) and _same(a.rows, b.rows))]


def _same(first: Exponents | None, second: Exponents | None) -> bool:
    """One row stands for every expert."""
    try:
        return bool((_or_zero(first) == _or_zero(second)).all())
    except ValueError:  # their shapes differ
        return False


def _or_zero(exponents: Exponents | None) -> Exponents:
    return np.zeros((1, 1), np.int8) if exponents is None else exponents
