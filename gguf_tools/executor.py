"""Run a plan: cut it into jobs of a few rows, run them on threads, and write their bytes in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .arrays import Bytes
from .codecs.coding import all_finite, encode, is_finite
from .container import types
from .errors import Error
from .output import atomic_output
from .plan import Plan, PlannedTensor

Progress = Callable[[int, int], None]

# Large enough to hide Python's overhead, small enough to stay in the CPU's cache.
JOB_BYTES = 4 << 20
# Bounds memory on machines with very many cores.
_MAX_JOBS_IN_FLIGHT = 32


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


def jobs_of(tensor: PlannedTensor) -> Iterator[Job]:
    source = tensor.source
    if not tensor.weights:
        return
    row_bytes = (tensor.type if tensor.copied else types.F32).bytes_for(source.row_length)
    step = max(JOB_BYTES // row_bytes, 1)
    # Within one expert, so that a job reads one stored tensor; but tiny matrices, as of convolutions, go together.
    span = source.matrix_rows if source.matrix_rows * row_bytes >= 4096 else source.rows
    for first in range(0, source.rows, span):
        for start in range(first, first + span, step):
            yield Job(tensor, start, min(start + step, first + span))


def usable_cores() -> int:
    """The cores that this process may run on, less what a container's CPU quota forbids."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, -(-quota // period)))


def in_order(pool: Executor, jobs: Iterable[Job], window: int) -> Iterator[tuple[Job, Bytes]]:
    running: deque[tuple[Job, Future[Bytes]]] = deque()
    for job in jobs:
        running.append((job, pool.submit(job)))
        if len(running) >= window:
            oldest, future = running.popleft()
            yield oldest, future.result()
    for job, future in running:
        yield job, future.result()


def write_plan(plan: Plan, target: Path, threads: int | None = None, progress: Progress | None = None) -> None:
    if threads is not None and threads < 1:
        raise Error(f"threads is {threads}. Give 1 or more.")
    threads = threads or usable_cores()
    jobs = (job for tensor in plan.tensors for job in jobs_of(tensor))
    pool = ThreadPoolExecutor(threads)
    try:
        with atomic_output(target, plan.encoded_header, plan.size) as output:
            if progress:
                progress(output.written, plan.size)
            for job, data in in_order(pool, jobs, min(4 * threads, _MAX_JOBS_IN_FLIGHT)):
                output.write(data.reshape(-1).data)
                if job.stop == job.tensor.source.rows:
                    output.write(bytes(-job.tensor.size % plan.alignment))
                if progress:
                    progress(output.written, plan.size)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
