"""A job that writes its own bytes. The plan knows every offset, so nothing need pass through one thread."""

from dataclasses import dataclass
from pathlib import Path

from ..storage.outputs import write_range
from .jobs import Job


@dataclass(frozen=True)
class PlacedJob:
    """A job, and for each of its forms the files and offsets where that tensor begins."""

    job: Job
    places: tuple[tuple[tuple[Path, int], ...], ...]

    @property
    def result_bytes(self) -> int:
        """The size of all that it writes."""
        return self.job.result_bytes

    def __call__(self) -> None:
        """Raises `Error` as the job does, and OSError if a write fails."""
        for tensor, piece, places in zip(self.job.forms, self.job(), self.places, strict=True):
            within = self.job.start * tensor.type.bytes_for(tensor.source.row_length)
            for path, offset in places:
                write_range(path, offset + within, piece.reshape(-1).data)
