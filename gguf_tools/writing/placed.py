"""A job that knows where its bytes go. The plan has every offset, so nothing need pass through one thread."""

import zlib
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ..common.arrays import Bytes
from ..common.buffers import aligned_with
from ..planning.plan import PlannedTensor
from ..storage.outputs import PendingFile
from ..storage.ranges import Piece
from ..storage.thread_writer import ThreadWriter
from ..workers.threads import Runner
from .jobs import Job

Places: TypeAlias = dict[PlannedTensor, list[tuple[Path, int]]]  # where each tensor begins, in each file that has it


class Extent(NamedTuple):
    """Where one of a job's results goes."""

    result: int
    path: Path
    offset: int
    size: int


@dataclass(frozen=True)
class PlacedJob:
    """A job, with an extent for each file that needs each of its results."""

    job: Job
    extents: list[Extent]
    size: int  # of all its extents
    is_recorded: bool = False  # by a run with --resume, which needs checksums

    @property
    def result_bytes(self) -> int:
        """The size of what it returns. A result that several files need is there once."""
        return self.job.result_bytes

    def __call__(self) -> list[Bytes]:
        """The job's results. Raises `Error` as the job does."""
        return self.job()

    def pieces(self, results: list[Bytes]) -> list[Piece]:
        """The results in their places."""
        return [Piece(path, offset, results[result].reshape(-1).data) for result, path, offset, _ in self.extents]

    def checksums(self, pieces: list[Piece]) -> list[int]:
        """The CRC-32 of each of its pieces, if the job is recorded."""
        return [zlib.crc32(piece.data) for piece in pieces] if self.is_recorded else []

    def checksums_on_disk(self) -> list[int]:
        """The CRC-32s of what its extents hold now. Raises OSError if a file cannot be read."""
        found = []
        for _, path, offset, size in self.extents:
            with path.open("rb") as file:
                file.seek(offset)
                found.append(zlib.crc32(file.read(size)))
        return found


Written: TypeAlias = tuple[PlacedJob, list[int]]  # with its checksums


def placed(job: Job, places: Places, *, is_recorded: bool = False) -> PlacedJob:
    """Work out where the results of a job go."""
    extents, total = [], 0
    for result, tensor in enumerate(job.forms):
        row_bytes = tensor.type.bytes_for(tensor.source.row_length)
        size = (job.stop - job.start) * row_bytes
        for path, offset in places[tensor]:
            extents.append(Extent(result, path, offset + job.start * row_bytes, size))
            total += size
    return PlacedJob(job, extents, total, is_recorded)


@dataclass(frozen=True)
class _Writing:
    job: PlacedJob
    writer: ThreadWriter
    result_bytes: int = 0

    def __call__(self) -> tuple[Future[None], list[int]]:
        with aligned_with(self.job.extents[0].offset):
            pieces, job = self.job.pieces(self.job()), self.job.job  # bytes that are copied are read too, to be checked
        forms = [job.forms[extent.result] for extent in self.job.extents]
        originals = [tensor.source.original(job.start) if tensor.copied else None for tensor in forms]
        return self.writer.write(list(zip(pieces, originals, strict=True))), self.job.checksums(pieces)


def write_on_threads(
    jobs: Iterable[PlacedJob], files: Mapping[Path, PendingFile], run: Runner
) -> Generator[Written, None, None]:
    """Yield each job, in order, once it has written its bytes. After this is closed, no thread writes."""
    with closing(ThreadWriter()) as writer, closing(run(_Writing(job, writer) for job in jobs)) as finished:
        for writing, (written, checksums) in finished:
            written.result()
            for extent in writing.job.extents:
                files[extent.path].wrote(extent.size)
            yield writing.job, checksums
