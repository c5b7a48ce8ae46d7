"""Run jobs on a Dask cluster. Workers read the source themselves, and send back only what is to be written."""

import contextlib
import logging
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic

from ..common.errors import Error
from ..common.extras import require_extra
from ..common.version import build
from .threads import JOBS_PER_THREAD, Runner, S, in_order

_log = logging.getLogger(__name__)

# A task costs the scheduler about half as much as a job costs a worker, so jobs travel together.
_MAX_JOBS_IN_TASK = 16
# These two bound the driver's memory.
_MAX_TASK_BYTES = 8 << 20
_MAX_TASKS_IN_FLIGHT = 32
_SECONDS_TO_CONNECT = 30


@dataclass(frozen=True)
class _Task(Generic[S]):
    jobs: list[S]

    def __call__(self) -> list[Any]:
        return [job() for job in self.jobs]


def tasks_of(jobs: Iterable[S]) -> Iterator[_Task[S]]:
    """Group jobs, in order, into tasks of a bounded length and result size."""
    group: list[S] = []
    size = 0
    for job in jobs:
        is_full = len(group) == _MAX_JOBS_IN_TASK or size + job.result_bytes > _MAX_TASK_BYTES
        if group and is_full:
            yield _Task(group)
            group, size = [], 0
        group.append(job)
        size += job.result_bytes
    if group:
        yield _Task(group)


@contextlib.contextmanager
def on_cluster(address: str) -> Iterator[Runner]:
    """A Runner on the cluster whose scheduler is at `address`.

    Raises Error if it cannot be reached, has no workers, or has workers with another build of hf2gguf.
    """
    require_extra("dask", "distributed")
    import distributed

    try:
        client = distributed.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"Cannot reach a Dask scheduler at {address}. Start one with `dask scheduler`.") from error

    def run(jobs: Iterable[S]) -> Generator[tuple[S, Any], None, None]:
        threads = max(sum(client.nthreads().values()), 1)
        window = min(JOBS_PER_THREAD * threads, _MAX_TASKS_IN_FLIGHT)
        try:
            # The scheduler gives the jobs of a lost worker to the others.
            for task, results in in_order(client.get_executor(pure=False), tasks_of(jobs), window):
                yield from zip(task.jobs, results, strict=True)
        except distributed.KilledWorker as error:
            raise Error(
                "A job killed several Dask workers in turn. Give each more memory, and see their logs."
            ) from error

    with client:
        _check_workers(client)
        _log.info("Joined the Dask cluster at %s, which has %d workers", address, len(client.nthreads()))
        yield run


def _check_workers(client: Any) -> None:
    try:
        client.wait_for_workers(1, timeout=_SECONDS_TO_CONNECT)
    except TimeoutError as error:
        raise Error("The Dask scheduler has no workers. Start some with `dask worker ADDRESS`.") from error
    try:
        builds = set(client.run(build).values())
    except ImportError:
        builds = {"none"}
    if builds != {build()}:  # another encoder might give other bytes
        raise Error(
            f"The Dask workers have hf2gguf {', '.join(sorted(builds))}, not {build()}. Install the same on all."
        )
