"""Carry plans out: run the jobs of their tensors, and write each job's bytes to every file that needs them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from ..common.errors import Error
from ..options import Progress
from ..planning.plan import Plan, PlannedTensor
from ..storage.outputs import Output, atomic_outputs
from ..tensors.sources import Source
from ..workers.threads import Runner, on_threads
from .jobs import Job, jobs_of


def write_plans(
    models: Sequence[Mapping[Path, Plan]],
    run: Runner | None = None,
    progress: Progress | None = None,
    obsolete: Sequence[Path] = (),
) -> None:
    """Write models, each given as its parts in order. A form that several files share is encoded once.

    Raises `Error` if a source cannot be read or a file cannot be written. No target is touched until all are complete.
    The `obsolete` files go when the new ones come.
    """
    plans = {path: plan for parts in models for path, plan in parts.items()}
    total = sum(plan.size for plan in plans.values())
    done = total - sum(tensor.size for plan in plans.values() for tensor in plan.tensors)  # headers and padding
    sizes = [{path: plan.size for path, plan in parts.items()} for parts in models]
    with atomic_outputs(sizes, obsolete) as outputs:
        places: dict[PlannedTensor, list[tuple[Output, int]]] = defaultdict(list)
        for path, plan in plans.items():
            outputs[path].write_header(plan.encoded_header)
            for tensor, offset in zip(plan.tensors, plan.offsets, strict=True):
                places[tensor].append((outputs[path], len(plan.encoded_header) + offset))
        if progress:
            progress(done, total)
        run = run or on_threads(None)
        with closing(run(_jobs_for(places))) as results:
            for job, pieces in results:
                for tensor, piece in zip(job.forms, pieces, strict=True):
                    within = job.start * tensor.type.bytes_for(tensor.source.row_length)
                    for output, offset in places[tensor]:
                        output.write_at(offset + within, piece.reshape(-1).data)
                        done += piece.size
                if progress:
                    progress(done, total)
        if done != total:
            raise Error(f"Wrote {done} bytes where {total} were planned. Please report this.")


def _jobs_for(tensors: Iterable[PlannedTensor]) -> Iterator[Job]:
    """The tensors of one source share their jobs, so that it is read once."""
    forms: dict[Source, list[PlannedTensor]] = defaultdict(list)
    for tensor in tensors:
        forms[tensor.source].append(tensor)
    for group in forms.values():
        yield from jobs_of(tuple(group))
