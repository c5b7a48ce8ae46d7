"""The `hf2gguf.transform.*` keys, which say what `--transform` did to a file's tensors. Runtimes ignore them.

A tensor's columns and rows were multiplied by powers of two, and then it may have been rotated. The rotation itself is
in `prism.hadamard.*`. A file that has those keys and no such record comes from a checkpoint that was folded already.
"""

import hashlib
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..common.arrays import Floats
from ..common.errors import Error, some
from ..container.values import Kind, Metadata, Value, array, natural
from ..tensors.input_transform import InputTransform, transformed
from ..tensors.sources import Source
from .hadamard import Folding, read_folding, with_folded_renamed

KEY_PREFIX = "hf2gguf.transform."
SCALE, HADAMARD = "scale", "hadamard"
PROBE_STEPS = 4  # to an octave
_VERSION = 1
_MAX_TABLE_BYTES = 64 << 20
_MAX_EXPONENT = 16
_ARRAY_HEAD = struct.Struct("<IQ")

Exponents: TypeAlias = NDArray[np.int8]


@dataclass(frozen=True, eq=False)
class Scaling:
    """The powers of two that a tensor was multiplied by. The elements of a norm or a bias count as its columns."""

    columns: Exponents | None = None  # [1, columns], or with a row for each expert
    rows: Exponents | None = None  # [matrices, rows of each]

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether it can be that of a tensor of this shape."""
        if not shape:
            return False
        experts = shape[0] if len(shape) > 1 else 1
        has_columns = self.columns is None or self.columns.shape in ((1, shape[-1]), (experts, shape[-1]))
        return has_columns and (self.rows is None or self.rows.shape == (1, *shape[:-1])[-2:])


def powers_of_two(exponents: Exponents) -> Floats:
    """The factors that exponents stand for."""
    return np.ldexp(np.float32(1), exponents)


@dataclass(frozen=True, eq=False)
class TransformRecord:
    """What was done to the source's tensors, by their names in the file."""

    scalings: Mapping[str, Scaling] = field(default_factory=dict)
    folding: Folding | None = None
    # For a few weights, log2 of each column's importance in the source, in `PROBE_STEPS`, as [1, columns].
    # They show whether a later importance matrix was measured on the source or on this file.
    probes: Mapping[str, Exponents] = field(default_factory=dict)
    _transforms: dict[tuple[int, int], InputTransform] = field(default_factory=dict, init=False)

    @property
    def steps(self) -> list[str]:
        """The transforms, in the order in which they were applied."""
        return [step for step, is_done in ((SCALE, self.scalings), (HADAMARD, self.folding)) if is_done]

    @property
    def digest(self) -> str | None:
        """It names the scales, so that an adapter can say which it fits. None if nothing is scaled."""
        digest = hashlib.sha256()
        for name, scaling in sorted(self.scalings.items()):
            for axis, exponents in (("columns", scaling.columns), ("rows", scaling.rows)):
                if exponents is not None:
                    digest.update(ascii((name, axis, exponents.shape)).encode() + exponents.tobytes())
        return digest.hexdigest() if self.scalings else None

    def input_transform(self, name: str, width: int) -> InputTransform | None:
        """What was done to a tensor's columns. Weights with the same exponents and rotation share one object."""
        columns = self.scalings.get(name, Scaling()).columns
        rotation = self.folding.rotation if self.folding and name in self.folding.tensors else None
        if rotation is None and columns is None:
            return None
        key = id(columns), width if rotation else 0
        if key not in self._transforms:
            scales = np.ones((1, width), np.float32) if columns is None else powers_of_two(columns)
            if rotation and rotation.signs:
                scales *= np.array(rotation.signs[width], np.float32)
            self._transforms[key] = InputTransform(scales, rotation.block_size if rotation else 1)
        return self._transforms[key]

    def keys(self) -> Metadata:
        """The keys that say so, with those of the rotation. Each distinct array is stored once, whatever its sign."""
        if not self.steps:
            return {}
        table: dict[tuple[tuple[int, ...], bytes], int] = {}

        def number_of(values: Exponents | None) -> int:
            if values is None:
                return 0
            if negated := table.get((values.shape, (-values).tobytes())):
                return -negated
            return table.setdefault((values.shape, values.tobytes()), len(table) + 1)

        names, numbers = list(dict.fromkeys([*self.scalings, *self.probes])), list[int]()
        for name in names:
            scaling = self.scalings.get(name, Scaling())
            numbers += map(number_of, (scaling.columns, scaling.rows, self.probes.get(name)))
        keys = {"version": natural(_VERSION), "steps": array(Kind.STRING, self.steps)}
        if names:
            keys |= {
                "tensors": array(Kind.STRING, names),
                # For each tensor: its columns, rows and probe, counted from 1. 0 is none, and -N the negative of N.
                "entries": array(Kind.INT32, numbers),
                "shapes": array(Kind.INT32, [size for shape, _ in table for size in shape]),
                "table": _byte_array(zlib.compress(b"".join(values for _, values in table))),
            }
        return {KEY_PREFIX + key: value for key, value in keys.items()} | (self.folding.keys() if self.folding else {})

    def misfits(self, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
        """The tensors among these whose shapes it cannot be meant for."""
        wrong = [name for name, it in self.scalings.items() if name in shapes and not it.fits(shapes[name])]
        wrong += [name for name, it in self.probes.items() if name in shapes and not Scaling(it).fits(shapes[name])]
        if self.folding:
            rotation = self.folding.rotation
            widths = {name: shapes[name][-1] for name in self.folding.tensors if shapes.get(name)}
            wrong += [name for name, width in widths.items() if not rotation.fits(width)]
        return list(dict.fromkeys(wrong))


def _byte_array(data: bytes) -> Value:
    """As `array` would give it, but with no Python number for each of millions of bytes."""
    return Value(Kind.ARRAY, _ARRAY_HEAD.pack(Kind.UINT8, len(data)) + data)


def replay(record: TransformRecord, sources: Mapping[str, Source]) -> dict[str, Source]:
    """Untransformed sources as the file holds them. Those that it leaves alone stay the same objects.

    It passes over the tensors that `sources` lacks. Raises `Error` if the record does not fit the others.
    """
    if wrong := record.misfits({name: source.shape for name, source in sources.items()}):
        raise Error(f"The file's recorded transform does not fit {some(wrong, 3):.600}. Give the model it was made of.")
    replayed = dict(sources)
    for name, source in sources.items():
        columns, rows = record.input_transform(name, source.row_length), record.scalings.get(name, Scaling()).rows
        if columns is not None or rows is not None:
            replayed[name] = transformed(source, columns, None if rows is None else powers_of_two(rows))
    return replayed


def is_transformed(metadata: Metadata) -> bool:
    """Whether a file has any of the keys."""
    return any(key.startswith(KEY_PREFIX) for key in metadata)


def read_record(metadata: Metadata) -> TransformRecord | None:
    """What a file's keys say; None if it has none. Raises `Error` if they are malformed, or of a later release."""
    if not is_transformed(metadata):
        return None
    if metadata.get(KEY_PREFIX + "version") != natural(_VERSION):
        raise Error(f"{KEY_PREFIX}version is not {_VERSION}. Upgrade hf2gguf, or convert the model again.")
    steps, names = _items(metadata, "steps", Kind.STRING), _items(metadata, "tensors", Kind.STRING)
    numbers, table = _items(metadata, "entries", Kind.INT32), _table(metadata)
    if len(numbers) != 3 * len(set(names)) or len(numbers) != 3 * len(names):
        raise _malformed("entries does not have three numbers for each of the tensors")
    if max(map(abs, numbers), default=0) > len(table):
        raise _malformed("entries names an array that the table lacks")
    arrays = {it: table[it - 1] if it > 0 else -table[-it - 1] for it in set(numbers) if it}
    scalings, probes = {}, {}
    for name, columns, rows, probe in zip(names, numbers[::3], numbers[1::3], numbers[2::3], strict=True):
        if columns or rows:
            scalings[name] = Scaling(arrays.get(columns), arrays.get(rows))
        if probe:
            probes[name] = arrays[probe]
    used = {*numbers[::3], *numbers[1::3]} - {0}
    if any(arrays[it].min() < -_MAX_EXPONENT or arrays[it].max() > _MAX_EXPONENT for it in used):
        raise _malformed(f"an exponent is beyond {_MAX_EXPONENT}")
    record = TransformRecord(scalings, read_folding(metadata) if HADAMARD in steps else None, probes)
    if not steps or steps != record.steps:
        raise _malformed("steps does not list the transforms that the file has keys for")
    return record


def _table(metadata: Metadata) -> list[Exponents]:
    sizes, packed = _items(metadata, "shapes", Kind.INT32), metadata.get(KEY_PREFIX + "table")
    if packed is None and not sizes:
        return []
    if packed is None or not packed.is_array_of(Kind.UINT8):
        raise _malformed("table is missing, or is no array of UINT8")
    shapes = list(zip(sizes[::2], sizes[1::2], strict=False))
    total = sum(height * width for height, width in shapes)
    if len(sizes) % 2 or min(sizes, default=0) < 1 or total > _MAX_TABLE_BYTES:
        raise _malformed(f"shapes does not give pairs of sizes, of at most {_MAX_TABLE_BYTES} values in all")
    inflater = zlib.decompressobj()
    try:
        values = np.frombuffer(inflater.decompress(packed.payload[_ARRAY_HEAD.size :], total + 1), np.int8)
    except zlib.error:
        raise _malformed("table cannot be decompressed") from None
    if len(values) != total or not inflater.eof or inflater.unused_data:
        raise _malformed("table does not hold as many values as shapes says")
    ends = np.cumsum([height * width for height, width in shapes])
    return [part.reshape(shape) for part, shape in zip(np.split(values, ends[:-1]), shapes, strict=True)]


def _items(metadata: Metadata, key: str, kind: Kind) -> list[Any]:
    value = metadata.get(KEY_PREFIX + key)
    if value is not None and not value.is_array_of(kind):
        raise _malformed(f"{key} is no array of {kind.name}")
    return [] if value is None else list(value.decode())


def _malformed(fault: str) -> Error:
    return Error(f"The {KEY_PREFIX}* keys are malformed: {fault}. Convert the model again.")


def record_faults(metadata: Metadata, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[str]:
    """Why the record cannot be true of a file with these keys and tensors."""
    try:
        record = read_record(metadata)
    except Error as error:
        yield str(error)
        return
    if record and shapes:
        absent = [name for name in (*record.scalings, *record.probes) if name not in shapes]
        if wrong := list(dict.fromkeys(absent + record.misfits(shapes))):
            yield str(_malformed(f"they do not fit {some(wrong, 3):.600}"))


def with_record_renamed(metadata: Metadata, new_names: Mapping[str, str]) -> Metadata:
    """The keys once the tensors have these names. One that is not listed is gone. It renames any folding too."""
    record = read_record(metadata)
    metadata = with_folded_renamed(without_record(metadata), new_names)
    if record is None:
        return metadata
    scalings = {new_names[name]: it for name, it in record.scalings.items() if name in new_names}
    probes = {new_names[name]: it for name, it in record.probes.items() if name in new_names}
    return metadata | TransformRecord(scalings, record.folding and read_folding(metadata), probes).keys()


def without_record(metadata: Metadata) -> Metadata:
    """The other keys. Those of a rotation stay."""
    return {key: value for key, value in metadata.items() if not key.startswith(KEY_PREFIX)}
