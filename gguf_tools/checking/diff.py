"""Compare two models, key by key and tensor by tensor."""

import math
from collections.abc import Mapping

from ..codecs.coding import can_decode
from ..container.parts import GgufModel
from ..container.values import Value
from ..tensors.comparison import relative_errors
from ..tensors.from_gguf import true_sources
from ..tensors.sources import Stored
from ..writing.report import readable
from .report import Difference, KeyDifference, TensorDifference


def difference(model: GgufModel, other: GgufModel, *, data: bool, threads: int | None) -> Difference:
    ours, theirs = true_sources(model), true_sources(other)
    notes = {name: _obstacle(ours.get(name), theirs.get(name), data) for name in ours | theirs}
    errors = relative_errors({name: (ours[name], theirs[name]) for name, note in notes.items() if not note}, threads)
    finite = {name: error for name, error in errors.items() if math.isfinite(error)}
    tensors = [
        TensorDifference(
            name=readable(name),
            type=ours[name].stored_as if name in ours else None,
            other_type=theirs[name].stored_as if name in theirs else None,
            relative_error=finite.get(name),
            note=None if name in finite else note or "one is not finite, or the other is all zeros",
        )
        for name, note in notes.items()
    ]
    return Difference(
        other=readable(str(other.paths[0])), metadata=_keys(model.metadata, other.metadata), tensors=tensors
    )


def _obstacle(ours: Stored | None, theirs: Stored | None, data: bool) -> str | None:
    if ours is None or theirs is None:
        return "only in the other file" if ours is None else "only in this file"
    if (ours.rows, ours.row_length) != (theirs.rows, theirs.row_length):
        return f"the shapes differ: {list(ours.shape)} and {list(theirs.shape)}"
    if not data:
        return "not read"
    return None if can_decode(ours.packing.type) and can_decode(theirs.packing.type) else "not a float type"


def _keys(ours: Mapping[str, Value], theirs: Mapping[str, Value]) -> list[KeyDifference]:
    found = []
    for key in {**ours, **theirs}:
        pair = ours.get(key), theirs.get(key)
        if pair[0] != pair[1]:
            value, other_value = (each and readable(_shown(each, pair[1 - at])) for at, each in enumerate(pair))
            found.append(KeyDifference(key=readable(key), value=value, other_value=other_value))
    return found


def _shown(value: Value, other: Value | None) -> str:
    """From the first place where the two differ, if that is far in."""
    ours, theirs = value.decode(), other.decode() if other else None
    if not isinstance(ours, list | str):
        return f"{ours!r} ({value.kind.name.lower()})" if ours == theirs else repr(ours)
    if len(text := repr(ours[:60])) <= 60:
        return text
    pairs = zip(ours, theirs if type(theirs) is type(ours) else [], strict=False)
    at = next((index for index, (left, right) in enumerate(pairs) if left != right), 0)
    return f"length {len(ours)}, from {at}: {ours[at : at + 40]!r:.60}"
