"""Run a plan: cut it into jobs of a few rows, run them on threads, and write their bytes in order."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .arrays import Bytes
from .codecs.coding import all_finite, encode, is_finite
from .container import types
from .container.types import GgmlType
from .errors import Error
from .output import atomic_output
from .plan import Plan, PlannedTensor
from .sources import Source
from .threads import run_in_order

Progress = Callable[[int, int], None]

# Large enough to hide Python's overhead, small enough to stay in the CPU's cache.
JOB_BYTES = 4 << 20


@dataclass(frozen=True)
class Job:
    """Pure and picklable. Blocks never span rows, so the bytes do not depend on how rows are grouped."""

    tensor: PlannedTensor
    start: int
    stop: int

    def __call__(self) -> Bytes:
        tensor, source = self.tensor, self.tensor.source
        if tensor.copied:
            blocks = source.blocks(self.start, self.stop)
            if not is_finite(tensor.type, blocks):
                raise self._not_finite()
            return blocks
        with np.errstate(all="ignore"):
            values = source.floats(self.start, self.stop)
        try:
            return encode(tensor.type, values)
        except OverflowError:
            if not all_finite(values):
                raise self._not_finite() from None
            wider = "f32" if tensor.type == types.BF16 else "bf16"
            raise Error(
                f"{self._name()} holds {np.abs(values).max():.3g}, which is too large for {tensor.type.name}. "
                f"Use --outtype {wider} (in gguf-requant: --type {wider})."
            ) from None

    def _name(self) -> str:
        name, origin = self.tensor.name, self.tensor.source.origin
        return name if name == origin else f"{origin} ({name})"

    def _not_finite(self) -> Error:
        return Error(
            f"{self._name()} holds NaN or infinity, so the model would give garbage. "
            "Download the source again, or export it again from a sound checkpoint."
        )


def row_spans(source: Source, held_as: GgmlType) -> Iterator[tuple[int, int]]:
    if not source.rows * source.row_length:
        return
    row_bytes = held_as.bytes_for(source.row_length)
    step = max(JOB_BYTES // row_bytes, 1)
    # Within one expert, so that a job reads one stored tensor; but tiny matrices, as of convolutions, go together.
    span = source.matrix_rows if source.matrix_rows * row_bytes >= 4096 else source.rows
    for first in range(0, source.rows, span):
        for start in range(first, first + span, step):
            yield start, min(start + step, first + span)


def write_plan(plan: Plan, target: Path, threads: int | None = None, progress: Progress | None = None) -> None:
    jobs = (
        Job(tensor, *span)
        for tensor in plan.tensors
        for span in row_spans(tensor.source, tensor.type if tensor.copied else types.F32)
    )
    with atomic_output(target, plan.encoded_header, plan.size) as output, closing(run_in_order(jobs, threads)) as done:
        if progress:
            progress(output.written, plan.size)
        for job, data in done:
            output.write(data.reshape(-1).data)
            if job.stop == job.tensor.source.rows:
                output.write(bytes(-job.tensor.size % plan.alignment))
            if progress:
                progress(output.written, plan.size)
