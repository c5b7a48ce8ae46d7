"""Carry plans out: run the jobs of their tensors, and write each job's bytes to every file that needs them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from ..common.errors import Error
from ..options import Progress
from ..planning.plan import Plan
from ..storage.outputs import atomic_outputs
from ..storage.renaming import Replacement
from ..storage.saved_work import SavedWork
from ..workers.cluster import Cluster
from ..workers.threads import Runner, on_threads, run_in_order, thread_count
from .from_cluster import write_from_cluster
from .jobs import jobs_for, load_kernels
from .ledger import Ledger
from .placed import PlacedJob, Places, placed, write_on_threads


def write_plans(
    models: Sequence[Mapping[Path, Plan]],
    run: Runner | None = None,
    progress: Progress | None = None,
    replacement: Replacement | None = None,
    saved: SavedWork | None = None,
    threads: int | None = None,
) -> None:
    """Write models, each given as its parts in order. A form that several files share is encoded once.

    Raises `Error` if a source cannot be read or a file cannot be written. No target is touched until all are complete.
    Obsolete files go when the new ones come. Jobs that `saved` records as finished are not run again. Kernels
    are compiled on `threads` cores.
    """
    plans = {path: plan for parts in models for path, plan in parts.items()}
    total = sum(plan.size for plan in plans.values())
    done = total - sum(tensor.size for plan in plans.values() for tensor in plan.tensors)  # headers and padding
    sizes = [{path: plan.size for path, plan in parts.items()} for parts in models]
    ledger = Ledger(saved, plans) if saved else None
    with ExitStack() as stack:
        persistent = ledger.files if ledger else None
        outputs, handles = stack.enter_context(atomic_outputs(sizes, replacement or Replacement(), persistent))
        places: Places = defaultdict(list)
        for path, plan in plans.items():
            outputs[path].write_header(plan.encoded_header)
            for tensor, offset in zip(plan.tensors, plan.offsets, strict=True):
                places[tensor].append((outputs[path].temporary, len(plan.encoded_header) + offset))

        def all_jobs() -> Iterator[PlacedJob]:
            return (placed(job, places, is_recorded=bool(ledger)) for job in jobs_for(places))

        jobs = ledger.unfinished(all_jobs) if ledger else all_jobs()
        if ledger:
            done += ledger.size
            stack.enter_context(ledger.recording(handles))
        if progress:
            progress(done, total)
        files = {output.temporary: output for output in outputs.values()}
        if isinstance(run, Cluster):
            finished = write_from_cluster(jobs, files, run)
        else:
            # On another thread, since numba would lose a Ctrl-C.
            list(run_in_order([partial(load_kernels, places, thread_count(threads))], threads=1))
            finished = write_on_threads(jobs, files, run or on_threads(None))
        for job, checksums in stack.enter_context(closing(finished)):
            done += job.size
            if ledger:
                ledger.add((job, checksums), handles)
            if progress:
                progress(done, total)
        if done != total:
            raise Error(f"Wrote {done} bytes where {total} were planned. Please report this.")
