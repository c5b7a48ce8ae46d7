"""Run plans: cut their tensors into jobs of a few rows, and write each job's bytes to every file that needs them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..codecs.coding import all_finite, encode, is_finite
from ..common.arrays import Bytes, Floats
from ..common.errors import Error
from ..container import types
from ..options import Progress
from ..planning.importance import column_weights
from ..planning.plan import Plan, PlannedTensor
from ..storage.outputs import Output, atomic_outputs
from ..tensors.sources import row_spans
from ..workers.threads import Runner, on_threads


@dataclass(frozen=True)
class Job:
    """Rows of one source, in each form that is wanted. It is pure and picklable.

    Blocks never span rows, so the bytes do not depend on how rows are grouped.
    """

    forms: tuple[PlannedTensor, ...]
    start: int
    stop: int

    @property
    def result_bytes(self) -> int:
        return (self.stop - self.start) * sum(it.type.bytes_for(it.source.row_length) for it in self.forms)

    def __call__(self) -> list[Bytes]:
        values = None
        if not all(map(_is_ready, self.forms)):
            with np.errstate(all="ignore"):
                values = self.forms[0].source.floats(self.start, self.stop)
        return [self._copy(it) if _is_ready(it) or values is None else self._encode(it, values) for it in self.forms]

    def _copy(self, tensor: PlannedTensor) -> Bytes:
        blocks = (tensor.encoded or tensor.source).blocks(self.start, self.stop)
        if not is_finite(tensor.type, blocks):
            raise _not_finite(tensor)
        return blocks

    def _encode(self, tensor: PlannedTensor, values: Floats) -> Bytes:
        matrix = self.start // tensor.source.matrix_rows
        weights = column_weights(tensor.importance.floats(matrix, matrix + 1)[0]) if tensor.importance else None
        return encode_rows(tensor, values / np.float32(tensor.divisors[matrix]) if tensor.divisors else values, weights)


def _is_ready(tensor: PlannedTensor) -> bool:
    return tensor.copied or tensor.encoded is not None


def encode_rows(tensor: PlannedTensor, values: Floats, weights: Floats | None, targets: Floats | None = None) -> Bytes:
    try:
        return encode(tensor.type, values, weights, targets)
    except OverflowError:
        if not all_finite(values):
            raise _not_finite(tensor) from None
        wider = "f32" if tensor.type == types.BF16 else "bf16"
        raise Error(
            f"{_name(tensor)} holds {np.abs(values).max():.3g}, which is too large for {tensor.type.name}. "
            f"Use --outtype {wider} (in gguf-requant: --type {wider})."
        ) from None


def _name(tensor: PlannedTensor) -> str:
    return tensor.name if tensor.name == tensor.source.origin else f"{tensor.source.origin} ({tensor.name})"


def _not_finite(tensor: PlannedTensor) -> Error:
    return Error(
        f"{_name(tensor)} holds NaN or infinity, so the model would give garbage. "
        "Download the source again, or export it again from a sound checkpoint."
    )


def _jobs_of(forms: tuple[PlannedTensor, ...]) -> list[Job]:
    held_as = forms[0].type if all(tensor.copied for tensor in forms) else types.F32
    by_matrix = any(tensor.importance or tensor.divisors for tensor in forms)
    return [Job(forms, *span) for span in row_spans(forms[0].source, held_as, by_matrix=by_matrix)]


def write_plans(
    models: Sequence[Mapping[Path, Plan]], run: Runner | None = None, progress: Progress | None = None
) -> None:
    """Each model is its parts, in order. A source is read once, and a form that several files share is encoded once."""
    plans = {path: plan for parts in models for path, plan in parts.items()}
    total = sum(plan.size for plan in plans.values())
    with atomic_outputs([{path: plan.size for path, plan in parts.items()} for parts in models]) as outputs:
        places: dict[PlannedTensor, list[tuple[Output, int]]] = defaultdict(list)
        forms = defaultdict(list)
        done = total
        for path, plan in plans.items():
            outputs[path].write_header(plan.encoded_header)
            for tensor, offset in zip(plan.tensors, plan.offsets, strict=True):
                places[tensor].append((outputs[path], len(plan.encoded_header) + offset))
                done -= tensor.size
        for tensor in places:
            forms[tensor.source].append(tensor)
        if progress:
            progress(done, total)
        jobs = (job for group in forms.values() for job in _jobs_of(tuple(group)))
        with closing((run or on_threads(None))(jobs)) as results:
            for job, pieces in results:
                for tensor, piece in zip(job.forms, pieces, strict=True):
                    for output, offset in places[tensor]:
                        output.write_at(
                            offset + job.start * tensor.type.bytes_for(tensor.source.row_length), piece.reshape(-1).data
                        )
                        done += piece.size
                if progress:
                    progress(done, total)
        if done != total:
            raise Error(f"Wrote {done} bytes where {total} were planned. Please report this.")
