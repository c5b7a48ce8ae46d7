"""Record which jobs are finished, so that a later run does not do them again.

A run with the same fingerprint has the same jobs in the same order, and results come in that order. So it is enough to
record how many are done. No record is written before the bytes that it claims are on disk.
"""

import contextlib
import hashlib
import itertools
import logging
import os
import secrets
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..common.sizes import size_text
from ..planning.plan import Plan
from ..storage.journal import append_entry, flush_folder, read_entries
from ..storage.outputs import Handles
from ..storage.saved_work import SavedWork
from ..storage.targets import explained
from ..workers.threads import Runner, S
from .placed import PlacedJob

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_RECORDS: float = 2


class Ledger:
    """The partial file of each output, and the jobs whose bytes they hold. Raises `Error` if they cannot be made."""

    def __init__(self, saved: SavedWork, plans: Mapping[Path, Plan]) -> None:
        self.size = 0  # the bytes of the jobs that an earlier run finished
        self._output = next(iter(plans))
        self._journal = saved.folder / "written"
        self._folders = {path: saved.folder_beside(path) for path in plans}
        self._done = self._recorded = 0, 0  # a count of jobs, and their trail
        self._due = 0.0
        layout = hashlib.sha256()
        for plan in plans.values():
            layout.update(plan.encoded_header)
        with explained(self._output):
            if not self._take_over(layout.hexdigest(), plans):
                self._begin(layout.hexdigest(), plans)

    def unfinished(self, all_jobs: Callable[[], Iterator[PlacedJob]]) -> Iterator[PlacedJob]:
        """The jobs that follow the recorded ones."""
        jobs, size = all_jobs(), 0
        for job in itertools.islice(jobs, self._recorded[0]):
            self._count(job)
            size += job.size
        if self._done != self._recorded:
            _log.warning("Starting %s afresh: the work is cut into other jobs than before.", self._output)
            self._done = 0, 0
            return all_jobs()
        if size:
            _log.info("Resuming %s: %s are written already", self._output, size_text(size))
        self.size = size
        return jobs

    @contextlib.contextmanager
    def recording(self, handles: Handles) -> Iterator[None]:
        """However the block ends, record all that was added in it."""
        self._due = time.monotonic() + _SECONDS_BETWEEN_RECORDS
        try:
            yield
        finally:
            self._record(handles)
            with contextlib.suppress(OSError):  # if nothing else has failed, the next flush raises it again
                handles.flush()

    def add(self, job: PlacedJob, handles: Handles) -> None:
        """Count the next job, whose bytes `handles` has been told of."""
        self._count(job)
        if (now := time.monotonic()) >= self._due:
            self._due = now + _SECONDS_BETWEEN_RECORDS
            self._record(handles)

    def _count(self, job: PlacedJob) -> None:
        """The trail is a checksum of where the jobs wrote, so that a count is never applied to other jobs."""
        count, trail = self._done
        for _, _, offset, size in job.extents:
            trail = ((trail * 1_000_003 + offset) * 1_000_003 + size) % (2**61 - 1)
        self._done = count + 1, trail

    def _record(self, handles: Handles) -> None:
        handles.once_flushed(partial(append_entry, self._journal, self._done))

    def _name_files(self, token: str) -> None:
        """The token keeps a worker that outlives its run from writing to the files of another."""
        folders = enumerate(self._folders.items())
        self.files = {path: folder / f"{token}+{number}.partial" for number, (path, folder) in folders}

    def _take_over(self, layout: str, plans: Mapping[Path, Plan]) -> bool:
        entries = read_entries(self._journal)
        if not entries:
            return False
        self._name_files(entries[0]["token"])
        if entries[0]["layout"] != layout:
            reason = "its tensors or its metadata have changed"
        elif not all(file.is_file() and file.stat().st_size == plans[path].size for path, file in self.files.items()):
            reason = "a partial file is missing or cut short"
        else:
            self._recorded = tuple(entries[-1]) if entries[1:] else (0, 0)
            return True
        _log.warning("Starting %s afresh: %s.", self._output, reason)
        return False

    def _begin(self, layout: str, plans: Mapping[Path, Plan]) -> None:
        folders, token = set(self._folders.values()), secrets.token_hex(6)
        for stale in [self._journal, *(path for folder in folders for path in folder.glob("*.partial"))]:
            stale.unlink(missing_ok=True)
        self._name_files(token)
        for path, file in self.files.items():
            file.touch(exist_ok=False)
            os.truncate(file, plans[path].size)
        for folder in folders:
            flush_folder(folder)
        append_entry(self._journal, {"layout": layout, "token": token})


def remembering(run: Runner, folder: Path) -> Runner:
    """A Runner for jobs whose results are small, and fit in JSON. It records them in `folder`, and runs none twice."""
    journals = (folder / f"pass-{number}" for number in itertools.count())

    def run_the_rest(jobs: Iterable[S]) -> Generator[tuple[S, Any], None, None]:
        jobs, journal = iter(jobs), next(journals)
        with explained(journal):
            known = [result for batch in read_entries(journal) for result in batch]
        for result, job in zip(known, jobs, strict=False):  # in this order, no job is taken for which there is none
            yield job, result
        fresh, due = [], time.monotonic() + _SECONDS_BETWEEN_RECORDS
        try:
            with contextlib.closing(run(jobs)) as results:
                for job, result in results:
                    fresh.append(result)
                    if time.monotonic() >= due:
                        batch, fresh = fresh, []  # first, since Ctrl-C must not have it recorded twice
                        with explained(journal):
                            append_entry(journal, batch)
                        due = time.monotonic() + _SECONDS_BETWEEN_RECORDS
                    yield job, result
        finally:
            if fresh:
                with explained(journal):
                    append_entry(journal, fresh)

    return run_the_rest
