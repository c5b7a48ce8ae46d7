"""Run jobs on a Dask cluster. Workers read the source themselves, and send back only what is to be written."""

import contextlib
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from .errors import Error
from .extras import require_extra
from .threads import J, Runner, in_order
from .version import build

# Each result is at most a few megabytes, so this bounds the driver's memory.
_MAX_JOBS_IN_FLIGHT = 64
_SECONDS_TO_CONNECT = 30


@contextlib.contextmanager
def on_cluster(address: str) -> Iterator[Runner]:
    require_extra("dask", "distributed")
    import distributed

    try:
        client = distributed.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"Cannot reach a Dask scheduler at {address}. Start one with `dask scheduler`.") from error

    def run(jobs: Iterable[J]) -> Generator[tuple[J, Any], None, None]:
        window = min(4 * sum(client.nthreads().values()), _MAX_JOBS_IN_FLIGHT)
        try:
            # The scheduler gives the jobs of a lost worker to the others.
            yield from in_order(client.get_executor(pure=False), jobs, max(window, 4))
        except distributed.KilledWorker as error:
            raise Error(
                "A job killed several Dask workers in turn. Give each more memory, and see their logs."
            ) from error

    with client:
        _check_workers(client)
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
