"""Fit a release's work to the disk: one pass if all its files fit, else rounds, or a refusal with the sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gguf_tools.common.errors import Error
from gguf_tools.common.sizes import size_text

from .record import ReleaseRecord
from .rounds import Footprint, in_rounds, peak_of, with_margin


@dataclass(frozen=True)
class Schedule:
    """The keys of each round's files, and the names of our earlier files that must go first."""

    rounds: Sequence[Sequence[str]]
    in_the_way: Sequence[str] = ()
    reason: str | None = None  # why any file does not stay in the folder


def schedule_of(
    files: Sequence[Footprint], record: ReleaseRecord, *, download: int, matrix: int, uploads: bool
) -> Schedule:
    """`download` and `matrix` are what those add to the disk for good. Raises `Error` if there is no way."""
    folder = record.folder
    free, needed = folder.room(), download + matrix + peak_of(files)
    if (with_margin(needed) if uploads else needed) <= free:
        return Schedule([[it.key for it in files]])

    def refusal(what: str, size: int, room: int, remedy: str = "") -> Error:
        remedy += f" With --remote, the source's {size_text(download)} are not downloaded." if download else ""
        return Error(
            f"Too little disk space in {folder.path}: building and checking {what} takes {size_text(size)}, and there "
            f"is room for {size_text(room)}. Free some space, or give --out a folder on another disk.{remedy}"
        )

    if not uploads:
        sizes = ", ".join(f"{record.builds[it.key].files[0].name} ({size_text(it.size)})" for it in files)
        raise refusal(sizes, needed, free, " Without --no-upload, each file is uploaded and removed in its turn.")

    spare, room = _spare_files(files, record), free - download - matrix
    rooms = [room + folder.size_of_all(spare[:count]) for count in range(len(spare) + 1)]
    plans = [in_rounds([replace(it, replaced=0) for it in files], each) for each in rooms]
    done, left = plans[-1]
    if left:
        models, sides = [it for it in left if it.role == "model"], [it for it in left if it.role != "model"]
        largest = max(models or sides, key=lambda it: peak_of([it]))
        least = [largest, *sides] if models == [largest] else [largest]
        names = " with ".join(f"{record.builds[it.key].files[0].name} ({size_text(it.size)})" for it in least)
        gained = rooms[-1] - room + sum(it.on_disk for each in done for it in each)
        raise refusal(f"{names} alone", download + matrix + peak_of(least), free + gained)
    count = next(number for number, (rounds, left) in enumerate(plans) if not left and len(rounds) <= len(done))
    rounds = [[it.key for it in each] for each in plans[count][0]]
    shortage = f"Building and checking all files takes {size_text(needed)}, and {size_text(free)} are free"
    if len(rounds) > 1:
        remedy = f"they go in {len(rounds)} rounds, and each is removed from the folder once it is uploaded"
    else:
        remedy = "files that are stale, or on the Hub already, are removed from the folder"
    return Schedule(rounds, spare[:count], f"{shortage}. So {remedy}." if count or len(rounds) > 1 else None)


def _spare_files(files: Sequence[Footprint], record: ReleaseRecord) -> list[str]:
    """Our files in the folder that are no loss: first those that this run replaces, then those that the Hub has."""
    due = {it.key: it for it in files}
    keys = [key for key, it in due.items() if not it.on_disk] + [key for key in record.builds if key not in due]
    needed = {file.name for key, it in due.items() if it.on_disk for file in record.builds[key].files}
    names = [name for key in keys for name in record.folder.earlier_files(record.builds[key].files)]
    return [name for name in dict.fromkeys(names) if name not in needed]
