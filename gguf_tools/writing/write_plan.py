"""Carry plans out: run the jobs of their tensors, and write each job's bytes to every file that needs them."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeAlias

from ..common.errors import Error
from ..options import Progress
from ..planning.plan import Plan, PlannedTensor
from ..storage.outputs import Output, atomic_outputs
from ..workers.threads import Runner, on_threads
from .jobs import Job
from .placed import PlacedJob
from .sequence import jobs_for

_Places: TypeAlias = dict[PlannedTensor, list[tuple[Output, int]]]  # where each tensor begins, in each file that has it


def write_plans(
    models: Sequence[Mapping[Path, Plan]],
    run: Runner | None = None,
    progress: Progress | None = None,
    obsolete: Sequence[Path] = (),
    *,
    workers_write: bool = True,
) -> None:
    """Write models, each given as its parts in order. A form that several files share is encoded once.

    Raises `Error` if a source cannot be read or a file cannot be written. No target is touched until all are complete.
    The `obsolete` files go when the new ones come. Unless `workers_write`, they send their bytes here.
    """
    plans = {path: plan for parts in models for path, plan in parts.items()}
    total = sum(plan.size for plan in plans.values())
    done = total - sum(tensor.size for plan in plans.values() for tensor in plan.tensors)  # headers and padding
    sizes = [{path: plan.size for path, plan in parts.items()} for parts in models]
    with atomic_outputs(sizes, obsolete) as outputs:
        places: _Places = defaultdict(list)
        for path, plan in plans.items():
            outputs[path].write_header(plan.encoded_header)
            for tensor, offset in zip(plan.tensors, plan.offsets, strict=True):
                places[tensor].append((outputs[path], len(plan.encoded_header) + offset))
        if progress:
            progress(done, total)
        write = _write_in_workers if workers_write else _write_here
        with closing(write(jobs_for(places), places, run or on_threads(None))) as written:
            for size in written:
                done += size
                if progress:
                    progress(done, total)
        if done != total:
            raise Error(f"Wrote {done} bytes where {total} were planned. Please report this.")


def _write_in_workers(jobs: Iterable[Job], places: _Places, run: Runner) -> Generator[int, None, None]:
    """Yields the bytes that each job wrote."""
    files = {tensor: tuple((output.temporary, offset) for output, offset in each) for tensor, each in places.items()}
    with closing(run(PlacedJob(job, tuple(files[tensor] for tensor in job.forms)) for job in jobs)) as results:
        for placed, _ in results:
            job, written = placed.job, 0
            for tensor in job.forms:
                size = (job.stop - job.start) * tensor.type.bytes_for(tensor.source.row_length)
                for output, _offset in places[tensor]:
                    output.wrote(size)
                    written += size
            yield written


def _write_here(jobs: Iterable[Job], places: _Places, run: Runner) -> Generator[int, None, None]:
    """Yields the bytes that were written for each job."""
    with closing(run(jobs)) as results:
        for job, pieces in results:
            written = 0
            for tensor, piece in zip(job.forms, pieces, strict=True):
                within = job.start * tensor.type.bytes_for(tensor.source.row_length)
                for output, offset in places[tensor]:
                    output.write_at(offset + within, piece.reshape(-1).data)
                    written += piece.size
            yield written
