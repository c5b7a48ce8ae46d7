"""Verify an adapter's file against the PEFT adapter that it was made from.

The source is the base with the adapter merged in, in float32, which is what PEFT computes. A right file's B times A is
the difference between that and the base. None of this goes through the code that writes adapters.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from gguf_tools.checking.adapter import misfits
from gguf_tools.checking.adapter_scales import fitted_scales
from gguf_tools.checking.check import check
from gguf_tools.common.arrays import Floats
from gguf_tools.common.errors import Error
from gguf_tools.container import types
from gguf_tools.container.parts import GgufModel, read_model
from gguf_tools.container.values import Metadata
from gguf_tools.options import PathLike
from gguf_tools.runtimes import adapters
from gguf_tools.runtimes.accepted import read_accepted
from gguf_tools.runtimes.transform_record import replay
from gguf_tools.tensors.from_gguf import sources_of
from gguf_tools.tensors.names import OUTPUT, TOKEN_EMBEDDING
from gguf_tools.tensors.operations import transpose
from gguf_tools.tensors.rounding_error import usual_error
from gguf_tools.tensors.sources import Source, Stored, row_spans
from gguf_tools.workers.threads import run_in_order

from ..checkpoint.folder import Folder
from ..lora.updates import read_pairs
from ..opening.adapter import tower_differences
from ..opening.loading import load
from ..opening.mapped import MappedModel, map_model
from ..options import MappingOptions, SourceOptions
from .differences import Mismatch, declared
from .transform import RECORD_KEY

# The update is found as the difference of two float32 weights, so it is off by this share of the weight.
_SUBTRACTION_ERROR = 1e-6
_ERROR_MARGIN = 2  # over the usual errors of A's and B's types together


@dataclass(frozen=True)
class AdaptedSource:
    """A base model, with and without its adapter."""

    base: MappedModel
    merged: MappedModel  # its tokenizer and keys are the base's, since an adapter's file has none
    invocation: list[int]  # the tokens that activate the adapter, if it is an activated LoRA
    declared: list[Mismatch]  # the major differences that any file of the adapter has


@dataclass(frozen=True)
class AdapterFindings:
    """What is wrong with an adapter's file, whichever file of the base it is applied to."""

    path: Path
    model: GgufModel | None  # None if it cannot be read
    problems: list[str]
    differences: list[Mismatch]

    def problems_with(self, base: GgufModel) -> list[str]:
        """Its own problems, and why llama.cpp cannot apply it to this file."""
        return [*self.problems, *(misfits(self.model, base) if self.model else ())]


def check_adapter_request(source: PathLike, activations: bool) -> None:
    """Raise `Error` for what `--lora` cannot be combined with."""
    if Path(source).is_file():
        raise Error(f"With --lora, the source is the PEFT adapter's folder or Hub id, but {source} is a file.")
    if activations:
        raise Error("--activations studies a file's own weights. Leave out --lora, and give the base as the source.")


def open_adapted(source: PathLike | Folder, opening: SourceOptions) -> AdaptedSource:
    """Map an adapter's base twice. Raises `Error` if the source is no adapter, or does not fit its base."""
    checkpoint = load(source, opening, adapter_apart=True)
    adapter = checkpoint.adapter
    assert adapter
    options = MappingOptions(drop_extra_tokens=True)
    base = map_model(replace(checkpoint, folder=adapter.folder.base, adapter=None, warnings=[]), options)
    merged = map_model(replace(checkpoint, folder=adapter.folder.base), options)
    invocation = adapter.settings.alora_invocation_tokens or []
    return AdaptedSource(base, merged, invocation, declared(tower_differences(*read_pairs(adapter), checkpoint)))


def examine_adapter(path: Path, source: AdaptedSource, bases: Sequence[Path], threads: int | None) -> AdapterFindings:
    """Check the file, and compare each of its updates with the source's. Every weight of the base is read.

    An adapter that is fitted to channel scales is compared under those scales, which one of the `bases` must record.
    """
    checked = check(path, threads=threads)
    problems = [f"{path.name}: {problem}" for problem in checked.problems]
    if not checked.parts:
        return AdapterFindings(path, None, problems, [])
    model = read_model(path)
    if not adapters.is_adapter(model.metadata):
        return AdapterFindings(path, None, [f"{path.name} is no adapter. Give --lora the file of lora2gguf."], [])
    differences = [] if problems else [*_invocation(model, source), *_updates(model, source, bases, threads)]
    # The adapter's own record counts here, and not that of the base's file.
    recorded = read_accepted(model.metadata)
    differences += [Mismatch(it.names, it.text, is_fault=it.names[0] not in recorded) for it in source.declared]
    return AdapterFindings(path, model, problems, differences)


def _invocation(model: GgufModel, source: AdaptedSource) -> Iterator[Mismatch]:
    key = adapters.INVOCATION_KEY
    found = model.metadata[key].decode() if key in model.metadata else []
    if found != source.invocation:
        yield Mismatch((key,), f"{key} is {found}, where the source has {source.invocation}.")
    elif found:
        yield Mismatch((key,), "The activated LoRA was run as if it were active on every token.", is_fault=False)


@dataclass(frozen=True)
class _Pair:
    """An update as llama.cpp computes it: `strength * up @ down`, for each matrix."""

    up: Source
    down: Source
    strength: float
    usual_error: float  # relative, from rounding the two to their types

    @property
    def size(self) -> tuple[int, int, int]:
        return self.up.matrices, self.up.matrix_rows, self.down.row_length

    def rows(self, start: int, stop: int) -> Floats:
        """Rows of one matrix."""
        rank, matrix = self.down.matrix_rows, start // self.up.matrix_rows
        down = self.down.floats(matrix * rank, (matrix + 1) * rank)
        return self.up.floats(start, stop) @ down * np.float32(self.strength)


def _pair_of(name: str, a: Stored, b: Stored, alpha: float) -> _Pair:
    up, down = (a, transpose(b)) if name == TOKEN_EMBEDDING else (b, a)
    error = usual_error(a.packing.type) + usual_error(b.packing.type)
    return _Pair(up, down, adapters.strength(alpha, b.row_length), error)


def _keys_of(files: Sequence[Path]) -> Iterator[Metadata]:
    for file in files:
        with contextlib.suppress(Error):  # a damaged file is reported in its turn
            yield read_model(file).metadata


def _updates(model: GgufModel, source: AdaptedSource, bases: Sequence[Path], threads: int | None) -> Iterator[Mismatch]:
    alpha = model.metadata[adapters.ALPHA_KEY].decode() if adapters.ALPHA_KEY in model.metadata else 0.0
    factors = adapters.pairs_of(sources_of(*model.parts))
    pairs = {name: _pair_of(name, a, b, alpha) for name, (a, b) in factors.items()}
    before = {name: mapped.source for name, mapped in source.base.tensors.items()}
    if OUTPUT not in before and TOKEN_EMBEDDING in before:  # a tied head, which merging may untie
        before[OUTPUT] = before[TOKEN_EMBEDDING]
    merged = {name: mapped.source for name, mapped in source.merged.tensors.items()}
    scales = fitted_scales(model.metadata, pairs, _keys_of(bases))
    if scales is None:
        return  # it fits none of the files, and each says so
    try:
        before, merged = replay(scales, before), replay(scales, merged)
    except Error as misfit:
        yield Mismatch((RECORD_KEY,), str(misfit))
        return

    for name, after in merged.items():
        pair = pairs.pop(name, None)
        if name not in before or before[name].shape != after.shape:
            if pair:
                pairs[name] = pair
            continue  # a scale that merging has folded in, or a weight that it has fused
        if pair and pair.size != (after.matrices, after.matrix_rows, after.row_length):
            yield Mismatch((name,), f"The update of {name} does not have that weight's shape, {list(after.shape)}.")
        elif error := _excess_error(before[name], after, pair, threads):
            if pair is None:
                yield Mismatch((name,), f"The source's adapter changes {name}, and the adapter's file does not.")
            else:
                yield Mismatch((name,), f"The update of {name} is not the source's: it is off by {error:.1%}.")
    for name in pairs:
        yield Mismatch((name,), f"The adapter's file changes {name}, which the source lacks.")


def _excess_error(before: Source, after: Source, pair: _Pair | None, threads: int | None) -> float | None:
    """The update's relative error in the first matrix where rounding does not explain it; None if there is none."""
    spans = row_spans(after, types.F32, by_matrix=True)
    jobs = (partial(_sums_of_squares, before, after, pair, start, stop) for start, stop in spans)
    sums = np.zeros((after.matrices, 4))
    for _, (matrix, own_sums) in run_in_order(jobs, threads):
        sums[matrix] += own_sums
    allowed = _ERROR_MARGIN * pair.usual_error if pair else 0
    for weight, wanted, found, error in np.sqrt(sums):
        if error > allowed * wanted + _SUBTRACTION_ERROR * weight:
            return float(error / max(wanted, found))
    return None


def _sums_of_squares(
    before: Source, after: Source, pair: _Pair | None, start: int, stop: int
) -> tuple[int, list[float]]:
    """The matrix that these rows are in, and sums for the weight, the source's update, the file's and its error."""
    weight = after.floats(start, stop)
    wanted = weight - before.floats(start, stop)
    found = pair.rows(start, stop) if pair else np.zeros_like(wanted)
    sums = [math.fsum(np.einsum("ij,ij->i", each, each)) for each in (weight, wanted, found, found - wanted)]
    return start // after.matrix_rows, sums
