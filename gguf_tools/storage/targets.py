"""Name the files that are to be written, and check beforehand that they can be."""

import contextlib
import os
import re
import shutil
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ..common.errors import Error
from ..common.system_errors import cause_and_remedy
from .temporaries import remove_abandoned, resume_folder

# With the types that only forks and publishers have, such as Q4_K_L and UD-IQ2_M.
_LIKE_A_TYPE = re.compile(r"(?i)(ud-)?([it]?q\d|b?fp?\d|(nv|mx)fp\d|int\d)[\w-]*")


def fill_template(output: Path, type_name: str) -> Path:
    """Put the file's type in its path, with the placeholders that llama.cpp's converter takes."""
    filled = fill_folder(output, type_name)
    return filled.parent / filled.name.replace("{}", type_name.lower())


def fill_folder(folder: Path, type_name: str) -> Path:
    """Like `fill_template`, but a bare `{}` is left alone, since a folder may well have that in its name."""
    text = str(folder)
    for field in ("{ftype}", "{outtype}"):
        text = text.replace(field, type_name.lower()).replace(field.upper(), type_name.upper())
    return Path(text)


def names_folder(output: str | os.PathLike[str]) -> bool:
    """Whether `output` is a folder, or ends with a slash as one would."""
    return os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(output)  # noqa: PTH112 - it never raises


def is_like_a_type(output: str) -> bool:
    """Whether an argument that could name a file is rather a type, or a list of them, known or not."""
    return all(map(_LIKE_A_TYPE.fullmatch, output.split(","))) and not names_folder(output)


def check_is_no_type(output: str | os.PathLike[str] | None) -> None:
    """Raise `Error` for an output that was surely meant as a type. A `Path` says by itself that it is a file."""
    if isinstance(output, str) and is_like_a_type(output):
        raise Error(
            f"The output '{output}' looks like a type. Give a type that --help lists with its flag, or write "
            f"./{output} if a file of that name is meant."
        )


def real_path(path: Path) -> Path:
    """Where a write to `path` lands, with every link followed."""
    return Path(os.path.realpath(path))


def existing_folder(target: Path) -> Path:
    """The closest folder above `target` that exists."""
    return next(folder for folder in real_path(target).parents if os.path.isdir(folder))  # noqa: PTH112


@contextlib.contextmanager
def explained(target: Path) -> Iterator[None]:
    """Raise an OSError of the block as an `Error` about writing `target`."""
    try:
        yield
    except OSError as error:
        raise Error(
            f"Cannot write {target}: {cause_and_remedy(error)} Any earlier file of that name is intact."
        ) from error


def file_ids(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """What tells each of these files from all others, under any name or link. A missing one gives nothing."""
    ids = set()
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            ids.add((status.st_dev, status.st_ino))
    return ids


def is_read_only(path: Path) -> bool:
    """Whether it is a file that may not be written. A rename would replace it all the same, and so would root."""
    try:
        return not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))
    except OSError:
        return False


def check_target(target: Path, inputs: Iterable[Path]) -> None:
    """Raise `Error` for a target that is no valid path, or that it would do harm to replace."""
    check_targets([target], inputs)
    check_not_read_only([target])


def check_targets(targets: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise `Error` for a target that is no valid path, no regular file, or an input."""
    input_ids = file_ids(inputs)
    for target in targets:
        with explained(target):
            try:
                # Some links, such as /dev/stdout, lead to no path.
                status = (target if os.path.lexists(target) else real_path(target)).stat()
            except FileNotFoundError:
                continue
        if not stat.S_ISREG(status.st_mode):
            raise Error(f"The output {target} is not a regular file. Name a file to write.")
        if (status.st_dev, status.st_ino) in input_ids:
            raise Error(f"The output {target} is also an input. Choose another output name.")


def check_not_read_only(paths: Iterable[Path]) -> None:
    """Raise `Error` if one of these files, which are to be replaced or removed, is read-only."""
    if path := next(filter(is_read_only, paths), None):
        raise Error(f"{path} is read-only, so it stays as it is. Make it writable, or name another output.")


def check_writable(target: Path) -> None:
    """Raise `Error` unless `target` and the folders above it could be made. It leaves nothing on disk."""
    with explained(target):
        folder = existing_folder(target)
        new_names = real_path(target).relative_to(folder).parts
        for path in (real_path(target), *(folder / name for name in new_names)):
            with contextlib.suppress(FileNotFoundError):
                path.lstat()  # it fails otherwise for a name that is too long, or a file in place of a folder
        tempfile.TemporaryFile(dir=folder).close()


def check_space(sizes: Mapping[Path, int], *, resuming: bool = False) -> None:
    """Raise `Error` unless each disk has room for its files, once what killed runs left there is removed.

    A run that is `resuming` either fills the partial files of an earlier one or deletes them, so they count as room.
    """
    by_disk: dict[int, list[Path]] = defaultdict(list)
    for target in sizes:
        with explained(target):
            by_disk[existing_folder(target).stat().st_dev].append(target)
    remove_abandoned(map(real_path, sizes))
    for targets in by_disk.values():
        needed = sum(sizes[target] for target in targets)
        with explained(targets[0]):
            free = shutil.disk_usage(existing_folder(targets[0])).free
        folders = {resume_folder(real_path(target)) for target in targets}
        saved = {folder: size for folder in folders if (size := _partial_bytes(folder))}
        remedy = "Free some space, or write to another disk."
        if resuming:
            needed -= sum(saved.values())
        elif saved:
            remedy += (
                f" An interrupted run keeps {sum(saved.values())} bytes in {min(saved)}: add --resume to use them."
            )
        if free < needed:
            raise Error(
                f"Too little disk space for {targets[0]}: it needs {needed} bytes, and {free} are free. {remedy}"
            )


def _partial_bytes(folder: Path) -> int:
    """The disk space of the partial files in a folder. Where files can have holes, only what was written takes any."""
    total = 0
    with contextlib.suppress(OSError):
        for status in map(Path.stat, folder.glob("*.partial")):
            total += min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))
    return total
