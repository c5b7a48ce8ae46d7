"""Importance matrices: for each column of a weight, and each expert, the sum of its squared inputs."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

import numpy as np

from ..common import limits
from ..common.arrays import Floats
from ..common.errors import Error, raise_all, some
from ..container.header import MAGIC
from ..container.reader import read_gguf
from ..container.types import F32
from ..container.values import Metadata, natural
from ..storage.inputs import InputFile
from ..tensors.from_gguf import sources_of
from ..tensors.sources import Packing, Source, Stored
from .mix_types import OUTPUT, is_embedding

SUMS_SUFFIX, COUNTS_SUFFIX = ".in_sum2", ".counts"
KEY_PREFIX = "quantize.imatrix."


@dataclass(frozen=True)
class Importance:
    label: str
    sums: Mapping[str, Stored]
    dataset: str | None
    chunks: int | None

    def keys(self) -> Metadata:
        """With names alone, so that no local path is published."""
        names = {"file": self.label, "dataset": self.dataset}
        counts = {"entries_count": len(self.sums), "chunks_count": self.chunks}
        known = {key: PureWindowsPath(name).name for key, name in names.items() if name} | counts
        return {KEY_PREFIX + key: natural(value) for key, value in known.items() if value}

    def rows_for(self, weights: Mapping[str, Source], warnings: list[str]) -> dict[str, Source]:
        """For each weight that is covered, a source with one row for each of its matrices."""
        found: dict[str, Source] = {}
        problems = []
        for name in weights.keys() & self.sums.keys():
            sums, weight = self.sums[name], weights[name]
            shape, stored = (weight.matrices, weight.row_length), sums.rows * sums.row_length
            if stored != shape[0] * shape[1]:
                problems.append(
                    f"{self.label} has {stored} values for {name}, which needs {shape[0] * shape[1]}. "
                    "Use a matrix that was made from this model."
                )
                continue
            found[name] = replace(sums, shape=shape)
            values = found[name].floats(0, shape[0])
            if not (np.isfinite(values).all() and values.min() >= 0):
                problems.append(f"{self.label} holds NaN, infinity or a negative value for {name}. Make it again.")
        raise_all(self.label, sorted(problems))
        if weights and not found:
            raise Error(f"{self.label} covers no tensor that is to be quantized. Use a matrix made from this model.")
        # llama-imatrix records neither of these two by default.
        if absent := [name for name in weights if name not in found and name != OUTPUT and not is_embedding(name)]:
            warnings.append(f"{self.label} does not cover {some(absent)}, so all their columns count alike.")
        return found


def column_weights(sums: Floats) -> Floats | None:
    """Scale the sums of one matrix for the encoders. A zero says only that the text never used that column."""
    if not (is_seen := sums > 0).any():
        return None
    typical = np.median(sums[is_seen].astype(np.float64))
    return np.asarray(np.where(is_seen, np.clip(sums / typical, 1e-3, 1e6), 1), np.float32)


def read_importance(path: Path) -> Importance:
    file = InputFile.at(path)
    if file.size < 4 or file.read(0, 4).tobytes() != MAGIC:
        return _read_legacy(file)
    gguf = read_gguf(path)
    tensors = sources_of(gguf).items()
    sums = {
        name.removesuffix(SUMS_SUFFIX): it
        for name, it in tensors
        if name.endswith(SUMS_SUFFIX) and it.packing.type == F32
    }
    if not sums:
        raise Error(f"{path} is no importance matrix: it has no *{SUMS_SUFFIX} tensor. Make one with gguf-calibrate.")
    keys = {key: value.decode() for key, value in gguf.header.metadata.items() if key.startswith("imatrix.")}
    datasets, chunks = keys.get("imatrix.datasets"), keys.get("imatrix.chunk_count")
    dataset = str(datasets[0]) if isinstance(datasets, list) and datasets else None
    return Importance(str(path), sums, dataset, chunks if type(chunks) is int and 0 < chunks < 1 << 32 else None)


def _read_legacy(file: InputFile) -> Importance:
    """A count of entries; for each a name, a count of calls and its floats; then perhaps chunks and a dataset."""
    at = 0

    def take(size: int) -> int:
        nonlocal at
        if size < 0 or at + size > file.size:
            raise Error(f"{file.path} is truncated, or is no importance matrix. Download or make it again.")
        at += size
        return at - size

    def number() -> int:
        return int(struct.unpack("<i", file.read(take(4), 4).tobytes())[0])

    def text() -> str:
        size = number()
        return file.read(take(size if size <= limits.MAX_NAME_BYTES else -1), size).tobytes().decode(errors="replace")

    sums = {}
    for _ in range(min(number(), limits.MAX_TENSORS)):
        name, _calls, count = text(), number(), number()
        sums[name] = Stored(
            origin=name, shape=(count,), stored_as=F32.name, packing=Packing(F32), storage=file, offset=take(4 * count)
        )
    chunks = number() if at < file.size else 0
    return Importance(str(file.path), sums, text() if at < file.size else None, max(chunks, 0))
